#pragma once

#include <optional>
#include <string>
#include <vector>

#include "comm/address.h"
#include "quorum/member.h"
#include "quorum/secret.h"

namespace shardtune::quorum {

// Weights, as far as they can be told apart without looking. A vote can end differently on two replicas, which then
// make the same step in different attempts. So the lineage hashes the one before and the attempt.
struct State {
  bool operator==(const State&) const = default;

  int64_t step = 0;
  std::string lineage = "start";
};

// Some replicas, as each of them remembers it: they are all present if `size` members give this name.
struct Team {
  bool operator==(const Team&) const = default;

  std::string name;
  int64_t size = 0;
};

// Something that the replicas of one job must have in common, under the name that a message gives it.
struct JobSetting {
  bool operator==(const JobSetting&) const = default;

  std::string name;
  std::string value;
  bool is_digest = false;  // Then the value would tell people nothing.
};

// A message names the first difference, so causes come before their effects.
using JobSettings = std::vector<JobSetting>;

// What a replica tells the others with each request for a quorum.
struct MemberStatus {
  // Nothing, for a member that is not shardtune's.
  static std::optional<MemberStatus> of(const Member& member, const Secret& secret);
  Member as_member(const Secret& secret) const;

  // The `share` that a member claims, which a lighthouse shows without knowing the secret.
  static std::optional<double> share_of(const Member& member);

  std::string name() const { return id.substr(0, id.rfind(':')); }
  int ranks() const { return static_cast<int>(peer_servers.size()); }

  std::string id;                           // Its name, a colon, and a number that is new with each start.
  std::vector<comm::Address> peer_servers;  // By rank.
  JobSettings settings;
  std::string map;           // The digest of its ShardMap.
  int64_t started_ms = 0;    // Since 1970. Once established, the earliest of all with whom it has trained.
  bool established = false;  // It has committed a step since it started.

  int64_t request_id = 0;      // Counts its requests for a quorum.
  std::optional<State> state;  // None while it is half healed.
  int64_t saved_step = 0;      // Of its newest checkpoint.
  Team participants;           // Those whom it expects to share the next step's samples, itself included.
  int64_t weight = 0;          // As in its Pace.
  double share = 0;            // The fraction of those samples that it expects.
  Team link;                   // With whom it is connected.

  // Why it cannot be trusted or understood, if so. Only `id`, `started_ms` and `established` are then set.
  std::string foreign;
};

}  // namespace shardtune::quorum
