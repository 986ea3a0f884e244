#pragma once

#include <functional>
#include <string>

#include "comm/address.h"
#include "quorum/plan.h"
#include "quorum/secret.h"
#include "quorum/shard_map.h"

namespace shardtune::quorum {

// How one replica takes part in a job.
struct ReplicaOptions {
  comm::Address lighthouse;
  std::string name;
  int port = 0;  // Of rank 0's peer server.
  Secret secret;
  Duration timeout{};  // The longest silence of a peer.
  Duration give_up{};
  bool overlap = true;  // Of the reduction with the backward pass.
  JobSettings settings;
  PlanRules rules;
  ShardMap map;

  // Asked on any thread. While it is true the rank waits for no other replica.
  std::function<bool()> wants_to_stop;
};

// A time as a message shows it.
inline double seconds_in(Clock::duration time) { return std::chrono::duration<double>(time).count(); }

}  // namespace shardtune::quorum
