#pragma once

#include <cstdint>
#include <vector>

#include "step/forest.h"

namespace shardtune::step {

struct Batching {
  int64_t micro_batch_tokens = 0;  // A row that is shared counts once. A longer sample runs alone.
  int64_t micro_batches = 1;       // The most in one pass over the units.
  bool exact = false;              // The micro-batches are those of `cut_exactly`, and each is a pass.
};

// The indices of the samples in one micro-batch.
using MicroBatch = std::vector<int64_t>;
using Pass = std::vector<MicroBatch>;

// Partitions the forest's samples into each rank's passes. All ranks get equally many passes and micro-batches, perhaps
// empty, with about equally many rows in each, so that none waits long for another. Each micro-batch computes its own
// prefixes, so samples that open alike stay together unless the step is sooner done without that.
std::vector<std::vector<Pass>> partition(const Forest& forest, int ranks, const Batching& batching);

// Micro-batches that follow from the samples alone, from the lightest up. There is at least one, and only then may it
// be empty. They are as few as `tokens` allow, rounded up to a number that many counts of ranks divide.
std::vector<MicroBatch> cut_exactly(const Forest& forest, int64_t tokens);

// Gives those, or some of them, to the ranks in turn, with one in each pass. There is at least one pass.
std::vector<std::vector<Pass>> deal_singly(std::vector<MicroBatch> lightest_first, int ranks);

}  // namespace shardtune::step
