#pragma once

#include <functional>
#include <string>

#include "base/error.h"
#include "base/process.h"

namespace shardtune::launch {

// A process died or froze, or lost its GPU or a peer. Unlike other failures, it need not happen again after a restart.
class ProcessLost : public RunError {
 public:
  using RunError::RunError;
};

// All that this launcher's ranks know is that they have lost a peer.
class LossElsewhere : public ProcessLost {
 public:
  using ProcessLost::ProcessLost;
};

// A rank, replica or lighthouse in a forked process, whose exit status tells the parent what kind of error ended it.
// It outlives neither this object nor its parent.
class Child {
 public:
  enum class Ending : uint8_t {
    kSuccess,
    kFailure,
    kBadInput,
    kPeerLost,
    kPeerFailed,
    kStopped,
    kChildLost,
    kInterrupted,
    kRegroup,
    kSignal,
    kNotYet
  };

  Child(std::string name, const std::function<void()>& work);

  pid_t id() const { return process_.id(); }
  Ending poll();

  // Does nothing once it has ended.
  void send(int signal) const { process_.send(signal); }

  // Why it failed, under its name.
  std::string failure() const { return process_.describe_failure(); }

  // Throws that as what it was: InputError, Interrupted, Regroup, Stopped, ProcessLost or RunError.
  [[noreturn]] void report() const;

 private:
  ForkedProcess process_;
  Ending ending_ = Ending::kNotYet;
  int signal_ = 0;
};

}  // namespace shardtune::launch
