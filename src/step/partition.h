#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "unit/packed_batch.h"

namespace shardtune::step {

struct Batching {
  int64_t micro_batch_tokens = 0;  // A longer sample runs alone.
  int64_t micro_batches = 1;       // The most in one pass over the units.
};

// The indices of the samples in one micro-batch, longest first.
using MicroBatch = std::vector<int64_t>;
using Pass = std::vector<MicroBatch>;

// Partitions samples of these `lengths` into each rank's passes. All ranks get equally many passes and micro-batches,
// perhaps empty, with about equally many tokens in each, so that none waits long for another.
std::vector<std::vector<Pass>> partition(std::span<const int64_t> lengths, int ranks, const Batching& batching);

// The same for samples of one sequence whose stems are computed once. Those with one stem follow each other in a
// micro-batch, as far as it has room and no rank is left idle.
std::vector<std::vector<Pass>> partition_by_stem(std::span<const unit::Sample> samples, int ranks,
                                                 const Batching& batching);

}  // namespace shardtune::step
