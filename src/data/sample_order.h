#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "base/random.h"
#include "data/options.h"

namespace shardtune::data {

// Where a random permutation of [0, count), chosen by `random`, takes `index`. Needs no table.
int64_t permuted_index(int64_t index, int64_t count, RandomStream random);

// Which samples each step trains on. It has no state: any step can be asked for at any time, on any rank.
class SampleOrder {
 public:
  SampleOrder(int64_t sample_count, int64_t batch, uint64_t seed, bool shuffle);
  SampleOrder(int64_t sample_count, int64_t batch, uint64_t seed, const DataOptions& options);

  int64_t steps_per_epoch() const { return steps_per_epoch_; }
  int64_t samples_per_epoch() const { return std::min(steps_per_epoch_ * batch_, sample_count_); }

  // The steps of an epoch that leaves out no sample.
  int64_t steps_for_all() const;

  // The indices for `step`, counted from 1. An epoch's last step may be short; the next one starts a new epoch.
  std::vector<int64_t> samples(int64_t step) const;

 private:
  int64_t sample_count_;
  int64_t batch_;
  RandomStream random_;
  bool shuffle_;
  int64_t steps_per_epoch_ = 0;
};

}  // namespace shardtune::data
