#pragma once

#include "base/error.h"

namespace shardtune::launch {

// A run whose ranks agreed to end early, and that can be continued.
class Stopped : public RunError {
 public:
  using RunError::RunError;
};

// A deliberate stop: a signal or the program's caller asked for it, and nothing went wrong.
class Interrupted : public Stopped {
 public:
  using Stopped::Stopped;
};

// From now on SIGINT, SIGTERM and SIGHUP only ask to stop, in this process and all that it forks. Pressing Ctrl-C
// again, at least a second later, ends the process at once. A forked process that calls it again no longer shares
// its requests with its parent.
void catch_stop_signals();

bool stop_requested();

}  // namespace shardtune::launch
