#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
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
  std::vector<std::string> keeper_of_rank;
};

// Returns the keeper's reply.
Json say_hello(Channel& channel, uint64_t generation, int rank);

// A path need not be UTF-8.
Json describe_folder(const fs::path& folder);

struct Survey {
  KeeperAddress address;
  std::optional<Recovery> recovery;  // Only rank 0 has it.
  bool has_keepers = false;          // On any host,
  bool has_history = false;          // and whether one of them has served ranks before.
  int64_t kept_bytes = 0;            // Of this host's memory.
  int64_t ranks_here = 1;            // That have this host's keeper as their own,
  int64_t ranks_kept = 1;            // and whose shadows it is to hold.
};

// Every rank calls it, or else a launcher alone before it forks them. It changes nothing in the keepers, but cuts off
// whatever is left of earlier ranks.
Survey survey_keepers(const KeeperAddress& address, comm::Group& group);

// Every rank calls it before any loads. Unless `folder` is empty, its host's keeper moves what it holds there. Returns
// why that has failed, or nothing.
std::string move_shadows_to_disk(const KeeperAddress& address, const fs::path& folder, comm::Group& group);

// Once the run is over on all ranks. Any number of them may call it.
void end_keeper(const KeeperAddress& address);

}  // namespace shardtune::shadow
