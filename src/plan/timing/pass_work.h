#pragma once

#include "model/decoder.h"
#include "plan/timing/rows.h"
#include "plan/timing/work.h"

// The arithmetic of a model's passes, from its blocks' linear modules, buffers and mixing of tokens.
namespace shardtune::timing {

enum class Pass : uint8_t {
  kTraining,  // Forward and backward, with what is recomputed.
  kScoring,
  kDecoding,  // Each micro-batch has one token of each of its texts.
};

Work pass_work(const model::Architecture& model, const model::DecoderOptions& options, const Rows& rows, Pass pass);

// Attention's backward pass has five matmuls to the forward pass's two.
inline constexpr double kAttentionBackward = 2.5;

// Of all the model's weights, as a rank keeps them for its matmuls.
double weight_bytes(const model::Architecture& model, ops::DType compute);

}  // namespace shardtune::timing
