#pragma once

#include <optional>
#include <string>

#include "base/file.h"
#include "base/process.h"

// Starting a host's keeper. It runs under a supervisor, which holds its socket and starts an empty keeper in its place
// if it dies. Both are forked, so no kernel may have run in the caller yet, and have none of the caller's descriptors.
namespace shardtune::shadow {

// For a launcher that starts its ranks again. The keeper outlives neither this object nor the launcher.
class KeeperProcess {
 public:
  KeeperProcess() = default;
  KeeperProcess(const KeeperProcess&) = delete;
  KeeperProcess& operator=(const KeeperProcess&) = delete;
  ~KeeperProcess();

  // Starts it unless it is running, and returns the name of its socket.
  std::string start();

 private:
  std::optional<ForkedProcess> supervisor_;
  std::string name_;
};

// For a worker of torchrun, which starts the keeper unless another worker of this agent has. It ends with the agent, or
// by `end_keeper`. A worker may be a script that trains several runs, so each `output` has its own. Returns the name of
// its socket, or nothing if the agent cannot be found.
std::string start_keeper_beside_agent(const fs::path& output);

}  // namespace shardtune::shadow
