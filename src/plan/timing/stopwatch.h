#pragma once

#include <functional>

#include "ops/queue.h"

namespace shardtune::timing {

double wall_seconds();

// Times work as it would go on an idle machine, also on one that is busy.
class Stopwatch {
 public:
  // The work runs on at most so many `cores`, and this thread takes part.
  explicit Stopwatch(int cores) : cores_(cores) {}

  // The seconds of one call, from calling it for about `budget`. It may leave work in a `queue`.
  double time(const std::function<void()>& call, ops::Queue& queue, double budget = 0.06);

  // Of one call, on the host.
  double time_once(const std::function<void()>& call) const;

  // The share of the cores' time that this process got during the last `time`.
  double share_of_cores() const { return share_of_cores_; }

 private:
  int cores_;
  double share_of_cores_ = 1;
};

}  // namespace shardtune::timing
