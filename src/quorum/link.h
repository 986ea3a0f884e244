#pragma once

#include <future>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "comm/gloo_group.h"
#include "quorum/options.h"
#include "quorum/outboxes.h"
#include "quorum/peer_server.h"

namespace shardtune::quorum {

// The attempt under way cannot go on. Unlike the loss of one of its own ranks, a replica survives this.
class AttemptFailed : public RunError {
 public:
  using RunError::RunError;
};

// A rank of one of a quorum's members.
struct Endpoint {
  auto operator<=>(const Endpoint&) const = default;

  int place = 0;  // The member's, in the plan.
  int rank = 0;
};

// One rank's connections to the other members: to the same rank of each if all cut their parameters alike, and
// otherwise to every rank of the quorum. It watches them, and *breaks* when one falls silent or gives up, or its own
// replica gives up. A broken link gives up the request that led to it, and its calls throw AttemptFailed.
class Link {
 public:
  Link(const Plan& plan, Endpoint own, PeerServer& peer_server, const ReplicaOptions& options);
  ~Link();

  // Returns once the connections stand. Comes before any transfer.
  void connect();

  // Goes on with the same members for their next quorum.
  void renew(const Plan& plan);

  Endpoint own() const { return own_; }
  int members() const { return static_cast<int>(team_.size); }
  int endpoints() const { return static_cast<int>(endpoints_.size()); }  // With this one.

  // By place, once it is connected.
  std::span<const ShardMap* const> maps() const { return maps_; }

  // Starts an all-to-all, as a comm::Group does.
  comm::Event exchange(const std::function<comm::Exchange(Endpoint peer)>& with);

  // Every member's values, by place. All ranks of a member give the same, and all members equally many.
  template <typename T>
  std::vector<std::vector<T>> gather(const std::vector<T>& own) {
    static_assert(std::is_trivially_copyable_v<T>);
    std::vector all(members(), own);
    tell_members(std::as_bytes(std::span(own)),
                 [&](int place) { return std::as_writable_bytes(std::span(all[place])); });
    return all;
  }

  // The same for texts, whose lengths may differ.
  std::vector<std::string> gather_texts(const std::string& own);

  // Throws if it is broken.
  void check() const;

  // `lost` is the place of the member that is to blame, if one is known.
  void break_off(const std::string& reason, int lost = -1);

  // Ends it without giving anything up.
  void close();

  // Gloo can take long to notice that it cannot connect, and the destructor waits for that.
  bool is_still_connecting() const;

  const Team& team() const { return team_; }
  bool is_whole() const { return !ended_.stop_requested(); }
  int lost_member() const;

 private:
  struct Peer {
    int index;  // Among the endpoints.
    int place;
    std::string name;
    comm::Address address;
    PeerClient peer_server;
  };

  void watch(const Peer& peer);
  void watch_own_replica();
  int64_t request_id_of(int place) const;
  bool end(const std::string& reason, int lost);
  void post(const std::string& key, const std::string& value);
  std::string read(const std::string& key);
  void check_proofs();
  void gather_maps();
  void tell_members(std::span<const std::byte> own, const std::function<std::span<std::byte>(int place)>& theirs);
  int index_of(Endpoint endpoint) const;
  template <typename Action>
  auto or_break(const Action& action);
  [[noreturn]] void fail() const;

  PeerServer& peer_server_;
  const ReplicaOptions& options_;
  Team team_;
  Endpoint own_;
  bool is_alike_;
  std::string name_;                 // No other set of endpoints has had it.
  std::vector<int> ranks_;           // Of each member.
  std::vector<Endpoint> endpoints_;  // In order.
  std::vector<Peer> peers_;          // All of those but this one.
  std::vector<ShardMap> gathered_maps_;
  std::vector<const ShardMap*> maps_;

  mutable std::mutex mutex_;
  std::vector<int64_t> request_ids_;  // By place.
  std::string reason_;
  int lost_ = -1;
  std::unique_ptr<comm::AbandonableGroup> group_;
  std::stop_source ended_;
  std::optional<Outboxes> outboxes_;  // Over `group_`, once its members have proved who they are.

  std::future<void> connecting_;
  std::vector<std::jthread> watchers_;
};

}  // namespace shardtune::quorum
