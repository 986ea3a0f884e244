#pragma once

#include <cstdint>

#include "base/file.h"
#include "comm/group.h"

namespace shardtune::run {

// Writes usage.jsonl: every rank's memory, and the use of its GPU. Every rank makes the same calls.
class UsageLog {
 public:
  UsageLog(comm::Group& group, int64_t steps);

  // Most steps of a long run get no line, and then cost nothing. `output` is empty while the folder is not at hand.
  void stepped(int64_t step, const fs::path& output);

 private:
  double busy_share();

  comm::Group& group_;
  int64_t steps_;
  // The GPU's counts when its share was last logged.
  int64_t looks_ = 0;
  int64_t busy_looks_ = 0;
};

}  // namespace shardtune::run
