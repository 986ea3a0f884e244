#pragma once

#include <span>
#include <vector>

#include "ops/memory.h"
#include "unit/packed_batch.h"

namespace shardtune::model {

struct Rope {
  std::vector<float> frequencies;  // Already scaled; one for each pair that is rotated.
  // LongRoPE: a text of at least `long_from` tokens takes other frequencies throughout. 0 means never.
  std::vector<float> long_frequencies;
  int64_t long_from = 0;
  float gain = 1;  // Of the cosines and sines.
  // Unless the period is 0, a query is multiplied by 1 + query_growth * log(1 + floor(position / query_period)).
  float query_growth = 0;
  int64_t query_period = 0;
};

// RoPE's cosines and sines, computed once for each position and looked up for each token of a pass.
class RopeTable {
 public:
  // Only generated text goes beyond `positions`, and has its angles computed as it comes.
  RopeTable(const Rope& rope, ops::Kernels& kernels, ops::Arena& arena, int64_t positions, int64_t pass_tokens);

  void load(std::span<const unit::PackedBatch> batches);

  const Rope& rope() const { return rope_; }

  // A row for each token of the loaded pass, as Kernels::rope takes it.
  ops::Matrix angles() const { return angles_.col_range(0, 2 * std::ssize(rope_.frequencies)); }
  ops::Matrix query_scales() const {
    return rope_.query_period > 0 ? angles_.col_range(angles_.cols - 1, 1) : ops::Matrix();
  }

 private:
  void compute(const ops::Matrix& out);

  const Rope& rope_;
  ops::Kernels& kernels_;
  int64_t forms_;  // Position p has the row p * forms_, and under LongRoPE the next for long texts.
  ops::Matrix table_;
  ops::Matrix angles_;
  ops::Matrix rows_;
  std::vector<int32_t> host_rows_;
  std::vector<float> host_angles_;
};

}  // namespace shardtune::model
