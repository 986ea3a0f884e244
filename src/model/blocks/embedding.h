#pragma once

#include <span>
#include <vector>

#include "model/architecture.h"
#include "ops/memory.h"
#include "unit/packed_batch.h"

namespace shardtune::model {

// From a pass's tokens to the residual stream, and back to the table's gradient, a block of its rows at a time.
class Embedding {
 public:
  Embedding(const Architecture& model, ops::Kernels& kernels, ops::Arena& arena, int64_t tokens, ops::DType compute);

  // Load, look up every block, finish.
  void load(std::span<const unit::PackedBatch> batches);
  void look_up(const VocabularyBlock& block, const ops::Matrix& table, const ops::Matrix& stream) const;
  void finish(const ops::Matrix& stream) const;

  const ops::Matrix& ids() const { return ids_; }

  // NEFTune's, if the model has it: uniform within alpha / sqrt(the sample's tokens * hidden) either way.
  void add_noise(std::span<const unit::PackedBatch> batches, const ops::Matrix& keys, const ops::Matrix& stream);

  // Changes the stream's gradient into that of the rows that were looked up, for `add_gradient`.
  void begin_backward(const ops::Matrix& grad);
  void add_gradient(const VocabularyBlock& block, const ops::Matrix& grad, const ops::Matrix& table) const;

 private:
  void upload_ids() const;

  const Architecture& model_;
  ops::Kernels& kernels_;
  float scale_;
  ops::Matrix ids_;
  ops::Matrix ones_;  // These three are for a norm on the rows.
  ops::Matrix looked_up_;
  ops::Matrix grad_normed_;
  ops::Matrix noise_bounds_;
  std::vector<int32_t> host_ids_;
  std::vector<float> host_noise_bounds_;
};

}  // namespace shardtune::model
