#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "plan/workload.h"

namespace shardtune::timing {

// What one rank puts through a model. Its counts are means, and so need not be whole.
struct Rows {
  // Of so many `sequences`, the rows from the position `first` on.
  struct Stretch {
    double first = 0;
    double rows = 0;
    double sequences = 1;
  };

  // In an average one of the steps, on its busiest rank.
  static Rows of(std::span<const planning::Workload::Step> steps, int ranks, const step::Batching& batching);

  // In a sweep over a set, going by some of its samples.
  static Rows of(const data::Dataset& set, const planning::Plan& plan, int ranks);

  double tokens() const;

  // How many keys all the rows see, if none sees more than `window`. With 0 there is no such limit.
  double keys(int64_t window) const;

  std::vector<Stretch> stretches;
  double scored = 0;
  double micro_batches = 0;
  double passes = 0;
};

}  // namespace shardtune::timing
