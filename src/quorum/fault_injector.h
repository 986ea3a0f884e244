#pragma once

#include <cstdint>
#include <functional>
#include <mutex>
#include <set>
#include <string>

#include "base/file.h"

namespace shardtune::quorum {

// Fault injection: faults at chosen moments, to rehearse what a job does about them. Each is a file named
// ACTION:PHASE:STEP[:RANK] in the folder that SHARDTUNE_DRILL names, and is removed as it happens.
// docs/fault-tolerance.md has the words.
class FaultInjector {
 public:
  // Only a replica has those from kReduce on, and it lacks kBackward and kCommit.
  enum class Phase : uint8_t {
    kLoad,
    kForward,
    kBackward,
    kCommit,
    kUpdate,
    kSave,
    kValidate,
    kResult,
    kReduce,
    kVote,
    kVerdict,
    kHeal,
    kServe
  };

  // Throws InputError for a folder that holds anything else.
  explicit FaultInjector(int rank);

  bool is_in_use() const { return !folder_.empty(); }

  // What the action `wipe` does. Without it, nothing.
  void wipe_with(std::function<void()> kill_keeper) { kill_keeper_ = std::move(kill_keeper); }

  // Injects the faults of this phase that are due by `step`. Returns whether one of them drops the attempt.
  // Any thread may call it.
  bool reach(Phase phase, int64_t step);

 private:
  void warn_once(const std::string& name);

  fs::path folder_;
  int rank_;
  std::function<void()> kill_keeper_;
  std::mutex mutex_;
  std::set<std::string> warned_of_;
};

}  // namespace shardtune::quorum
