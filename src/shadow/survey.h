#pragma once

#include <optional>
#include <string>
#include <vector>

#include "comm/group.h"
#include "shadow/channel.h"
#include "shadow/inventory.h"

namespace shardtune::shadow {

// How a rank finds the keeper of its host.
struct KeeperAddress {
  std::string name;  // Of its socket. Empty if there is none.
  comm::Duration longest_silence = std::chrono::minutes(1);
};

// A rank's connection to the keeper of its host, and what all ranks have heard from theirs.
struct Greeting {
  // Every rank calls it. A keeper that does not answer counts as none.
  static Greeting exchange(const KeeperAddress& address, uint64_t generation, comm::Group& group,
                           const std::atomic<bool>* is_cancelled = nullptr);

  std::optional<Channel> channel;
  std::string keeper;            // Its name, or else
  std::string failure;           // why there is none.
  bool speaks_for_host = false;  // No lower rank has this keeper.
  pid_t process = 0;
  int64_t bytes_in_memory = 0;
  std::vector<std::string> keepers;  // Of all hosts, in the order of their ranks,
  int64_t epoch = 0;                 // and the highest among them.
};

// Returns the keeper's reply.
Json say_hello(Channel& channel, uint64_t generation, int rank);

struct Survey {
  KeeperAddress address;
  std::optional<Recovery> recovery;  // Only rank 0 has it.
  bool has_keepers = false;          // On any host,
  bool has_history = false;          // and whether one of them has served ranks before.
  int64_t kept_bytes = 0;            // Of this host's memory.
};

// Every rank calls it, or else a launcher alone before it forks them. It changes nothing in the keepers, but cuts off
// whatever is left of earlier ranks.
Survey survey_keepers(const KeeperAddress& address, comm::Group& group);

}  // namespace shardtune::shadow
