#pragma once

#include <cstdint>
#include <vector>

#include "unit/unit.h"

namespace shardtune::shard {

// A run of one parameter's elements in a flat buffer.
struct Piece {
  int parameter = 0;  // In its unit.
  int64_t first = 0;  // In the parameter.
  int64_t count = 0;
  int64_t offset = 0;  // In the buffer, or in the shard.
};

// How the parameters of a unit that are alike lie in one flat buffer, of which each rank owns an equal shard. Every
// parameter and every shard starts on a block boundary. The gaps hold zeros.
struct FlatLayout {
  // The pieces in the shard of `rank`. There may be none.
  std::vector<Piece> pieces_of(int rank) const;

  bool trained = false;
  ops::DType type = ops::DType::kF32;  // In which the model sees the weights.
  std::vector<Piece> parameters;       // Each one whole.
  int64_t shard_elements = 0;
  int64_t elements = 0;
};

// Trained weights are seen in the compute type. Frozen ones keep their own, unless the compute type is narrower.
std::vector<FlatLayout> lay_out(const unit::Unit& unit, ops::DType compute, int ranks);

}  // namespace shardtune::shard
