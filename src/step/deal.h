#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace shardtune::step {

// The indices of the samples in one micro-batch, longest first.
using Hand = std::vector<int64_t>;

// Deals samples of these `lengths` into micro-batches, by rank and then by round. All ranks get equally many, perhaps
// empty, and about equally many tokens in each round, so that none waits long for another. No micro-batch exceeds
// `tokens` unless it holds a single sample.
std::vector<std::vector<Hand>> deal(std::span<const int64_t> lengths, int ranks, int64_t tokens);

}  // namespace shardtune::step
