#pragma once

#include <span>
#include <vector>

#include "unit/packed_batch.h"

namespace shardtune::quorum {

// One replica's part of each step's samples. Every replica must partition alike, so this is part of the protocol. The
// engine's own partitioning may change between releases.
struct Share {
  bool operator==(const Share&) const = default;

  static Share whole() { return {0, {1}}; }

  int count() const { return static_cast<int>(weights.size()); }
  double fraction() const;
  bool is_even() const;

  // The indices of its items, longest first. All shares are about equally long for their weights. Each gets an item if
  // there are enough, since a replica that computes nothing could not show that it has become faster.
  std::vector<int64_t> choose(std::span<const int64_t> lengths) const;

  // The same for samples, by their tokens.
  std::vector<unit::Sample> balanced(std::span<const unit::Sample> samples) const;

  // Every `count`th sample. Where shares decide the result, they must not depend on how the engine balances.
  std::vector<unit::Sample> in_turn(std::span<const unit::Sample> samples) const;

  int index = 0;
  std::vector<int64_t> weights;  // Of all the participants. None, for a replica that is not one of them.
};

}  // namespace shardtune::quorum
