#pragma once

namespace shardtune::ops::gpu {

// While one lives, this thread may read a GPU's memory even after `discard_results` (progress.h). It is for values that
// were complete before the fault and that no collective writes, such as the state after a committed step.
class SettledValues {
 public:
  SettledValues();
  SettledValues(const SettledValues&) = delete;
  SettledValues& operator=(const SettledValues&) = delete;
  ~SettledValues();

  static bool are_being_read();
};

}  // namespace shardtune::ops::gpu
