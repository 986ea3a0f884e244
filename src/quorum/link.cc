#include "quorum/link.h"

#include <algorithm>
#include <array>

#include "quorum/pause.h"
#include "quorum/tile.h"

namespace shardtune::quorum {
namespace {

constexpr Duration kLongestBetweenPings{200};
constexpr Duration kBetweenOwnChecks{25};
constexpr const char* kOwnReplicaGaveUp = "another rank of this replica gave up the attempt";

}  // namespace

Link::Link(const Plan& plan, Endpoint own, PeerServer& peer_server, const ReplicaOptions& options)
    : peer_server_(peer_server),
      options_(options),
      team_(plan.link),
      own_(own),
      is_alike_(std::ranges::count(plan.members, plan.members.front().map, &MemberStatus::map) == members()),
      name_(is_alike_ ? fmt::format("{}-{}", team_.name, own.rank) : team_.name),
      maps_(members(), &options.map) {
  renew(plan);
  for (int place = 0; place < members(); ++place) {
    const MemberStatus& member = plan.members[place];
    ranks_.push_back(member.ranks());
    for (int rank = 0; rank < member.ranks(); ++rank) {
      if (is_alike_ && rank != own.rank) continue;
      const comm::Address& address = member.peer_servers.at(rank);
      if (Endpoint{place, rank} != own)
        peers_.push_back({endpoints(), place, member.name(), address, {address, member.id, options.secret}});
      endpoints_.push_back({place, rank});
    }
  }
  if (peers_.empty()) return;
  // The others give up if a rank of this replica falls silent.
  for (const Peer& peer : peers_) {
    if (peer.place != own.place) watchers_.emplace_back([this, &peer] { watch(peer); });
  }
  watchers_.emplace_back([this] { watch_own_replica(); });
}

Link::~Link() { close(); }

void Link::renew(const Plan& plan) {
  const std::scoped_lock lock(mutex_);
  request_ids_.clear();
  for (const MemberStatus& member : plan.members) request_ids_.push_back(member.request_id);
}

int64_t Link::request_id_of(int place) const {
  const std::scoped_lock lock(mutex_);
  return request_ids_[place];
}

int Link::lost_member() const {
  const std::scoped_lock lock(mutex_);
  return lost_;
}

void Link::watch(const Peer& peer) {
  const std::stop_token stop = ended_.get_token();
  const Duration between = std::min(kLongestBetweenPings, options_.timeout / 10);
  do {
    const auto [receipt, timed_out] = peer.peer_server.send(wire::kPing, {}, options_.timeout - between, stop);
    if (timed_out) {
      break_off(fmt::format("{} was silent for {:g}s", peer.name, seconds_in(options_.timeout)), peer.place);
    } else if (!receipt) {
      break_off(fmt::format("{} cannot be reached at {}", peer.name, peer.address.text()), peer.place);
    } else if (receipt->given_up >= request_id_of(peer.place)) {
      break_off(fmt::format("{} gave up the attempt", peer.name));
    }
  } while (pause_for(between, stop));
}

void Link::watch_own_replica() {
  while (pause_for(kBetweenOwnChecks, ended_.get_token())) {
    if (options_.wants_to_stop()) break_off("this replica is stopping");
    if (peer_server_.given_up() >= request_id_of(own_.place)) break_off(kOwnReplicaGaveUp);
  }
}

bool Link::end(const std::string& reason, int lost) {
  {
    const std::scoped_lock lock(mutex_);
    if (!reason_.empty()) return false;
    reason_ = reason;
    lost_ = lost;
    if (group_) group_->abandon(reason);
  }
  ended_.request_stop();
  return true;
}

void Link::break_off(const std::string& reason, int lost) {
  if (end(reason, lost)) peer_server_.give_up(request_id_of(own_.place));
}

void Link::close() { end("the link was closed", -1); }

void Link::fail() const {
  const std::scoped_lock lock(mutex_);
  throw AttemptFailed("{}", reason_);
}

void Link::check() const {
  const std::scoped_lock lock(mutex_);
  if (!reason_.empty()) throw AttemptFailed("{}", reason_);
}

template <typename Action>
auto Link::or_break(const Action& action) {
  try {
    return action();
  } catch (const comm::ConnectionLost& error) {
    const Peer& peer = *std::ranges::find(peers_, error.peer, &Peer::index);
    break_off(peer.place == own_.place ? kOwnReplicaGaveUp : fmt::format("lost the connection to {}", peer.name));
  } catch (const comm::PeerLost& error) {
    break_off(fmt::format("could not connect to the other replicas: {}", error.what()));
  }
  fail();
}

int Link::index_of(Endpoint endpoint) const {
  const auto found = std::ranges::lower_bound(endpoints_, endpoint);
  expect(found != endpoints_.end() && *found == endpoint, "a rank to which the link leads");
  return static_cast<int>(found - endpoints_.begin());
}

comm::Event Link::exchange(const std::function<comm::Exchange(Endpoint peer)>& with) {
  if (peers_.empty()) return {};
  const auto by_index = [&](int index) { return with(endpoints_[index]); };
  comm::Event event = or_break([&] { return outboxes_ ? outboxes_->exchange(by_index) : group_->exchange(by_index); });
  return comm::Event([this, event = std::move(event)]() mutable { or_break([&] { event.wait(); }); });
}

// Each rank hears from one rank of each other member: the same one, counting round if that has fewer.
void Link::tell_members(std::span<const std::byte> own, const std::function<std::span<std::byte>(int place)>& theirs) {
  const auto tells = [&](Endpoint from, Endpoint to) {
    return from.place != to.place && from.rank == to.rank % ranks_[from.place];
  };
  const auto with = [&](Endpoint peer) {
    return comm::Exchange{tells(own_, peer) ? own : std::span<const std::byte>(),
                          tells(peer, own_) ? theirs(peer.place) : std::span<std::byte>()};
  };
  exchange(with).wait();
}

std::vector<std::string> Link::gather_texts(const std::string& own) {
  std::vector<std::string> texts;
  for (const std::vector<size_t>& length : gather(std::vector{own.size()})) texts.emplace_back(length.front(), '\0');
  texts[own_.place] = own;
  tell_members(std::as_bytes(std::span(own)),
               [&](int place) { return std::as_writable_bytes(std::span(texts[place])); });
  return texts;
}

void Link::post(const std::string& key, const std::string& value) {
  for (const Peer& peer : peers_) {
    const wire::Note note{.request_id = request_id_of(peer.place), .key = team_.name + "/" + key, .value = value};
    if (peer.peer_server.send(wire::kPost, note, std::nullopt, ended_.get_token()).receipt) continue;
    break_off(fmt::format("{} cannot be reached at {}", peer.name, peer.address.text()), peer.place);
    fail();
  }
}

std::string Link::read(const std::string& key) {
  std::optional<std::string> value = peer_server_.take(team_.name + "/" + key, ended_.get_token());
  if (!value) fail();
  return *std::move(value);
}

bool Link::is_still_connecting() const {
  return connecting_.valid() && connecting_.wait_for(Duration(0)) != std::future_status::ready;
}

void Link::connect() {
  check();
  if (peers_.empty() || group_) return;
  // A member may be slow to come for good reasons, and Gloo waits only briefly.
  post(fmt::format("ready/{}", index_of(own_)), "");
  for (const Peer& peer : peers_) read(fmt::format("ready/{}", peer.index));

  connecting_ = std::async(std::launch::async, [this] {
    const comm::Noticeboard board{std::bind_front(&Link::post, this), std::bind_front(&Link::read, this)};
    std::unique_ptr<comm::AbandonableGroup> group =
        comm::connect_gloo(board, peer_server_.address().host, index_of(own_), endpoints());
    const std::scoped_lock lock(mutex_);
    if (!reason_.empty()) group->abandon(reason_);
    group_ = std::move(group);
  });
  while (connecting_.wait_for(kBetweenOwnChecks) != std::future_status::ready) check();
  or_break([&] { connecting_.get(); });
  check_proofs();
  or_break([&] { outboxes_.emplace(*group_, name_, kTileBytes, ended_.get_token()); });
  if (!is_alike_) gather_maps();
}

void Link::gather_maps() {
  for (std::vector<ShardMap::Slot>& slots : gather(options_.map.slots))
    gathered_maps_.push_back({ranks_[gathered_maps_.size()], std::move(slots)});
  std::ranges::transform(gathered_maps_, maps_.begin(), [](const ShardMap& map) { return &map; });
}

// Gloo takes a connection from whoever comes first.
void Link::check_proofs() {
  using Proof = std::array<char, 64>;
  // A proof names its reader too, so that a stranger cannot pass it on to another member.
  const auto claim = [&](int from, int to) { return fmt::format("{} {} {}", name_, from, to); };
  const int own = index_of(own_);
  std::vector<Proof> sent(endpoints());
  std::vector<Proof> proofs(endpoints());
  const auto with = [&](Endpoint endpoint) {
    const int peer = index_of(endpoint);
    std::ranges::copy(options_.secret.prove(claim(own, peer)), sent[peer].begin());
    return comm::Exchange{std::as_bytes(std::span(sent[peer])), std::as_writable_bytes(std::span(proofs[peer]))};
  };
  exchange(with).wait();
  for (const Peer& peer : peers_) {
    if (options_.secret.accepts(claim(peer.index, own), {proofs[peer.index].data(), sizeof(Proof)})) continue;
    break_off(fmt::format("a stranger connected in the place of {}", peer.name));
    fail();
  }
}

}  // namespace shardtune::quorum
