#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>

namespace shardtune::shadow {

// A process as /proc shows it. Its start tells it from a later one with the same id.
struct Process {
  // Nothing if it has ended.
  static std::optional<Process> of(pid_t id);

  bool is_alive() const;
  bool is_or_started(pid_t other) const;  // Through any number of processes in between.

  pid_t id = 0;
  pid_t parent = 0;
  uint64_t start = 0;
};

// For a worker of torchrun, perhaps under a script: the nearest of its ancestors that is no worker itself.
std::optional<Process> elastic_agent();

}  // namespace shardtune::shadow
