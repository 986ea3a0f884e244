#include "launch/host_tree.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <ranges>

#include "base/log.h"

namespace shardtune::launch {
namespace {

constexpr comm::Duration kBetweenDialsWhileWaiting{100};
constexpr comm::Duration kBetweenDialsWhileRunning{500};
// A name server that does not answer may take up one part in this many of the launcher's time.
constexpr int kPausePerLookUp = 10;
constexpr const char* kLauncherOfOtherVersion = "the hosts have different versions of shardtune; install one on all";

}  // namespace

HostTree::HostTree(comm::Credentials credentials, comm::Descriptor listener, int port, comm::Address master,
                   Duration longest_silence)
    : credentials_(std::move(credentials)),
      listener_(std::move(listener)),
      port_(port),
      longest_silence_(longest_silence),
      addresses_{{0, std::move(master)}} {}

void HostTree::learn(const Roll& roll) {
  if (roll.generation <= generation_) return;
  generation_ = roll.generation;
  for (const Host& host : roll.hosts) {
    if (host.index != 0)
      addresses_[host.index] = {host.address.empty() ? addresses_.at(0).host : host.address, host.port};
    // What was found out before may be of an earlier launcher there.
    if (host.index != caller_) dials_.erase(host.index);
  }
}

void HostTree::await_news(Duration longest) const {
  std::vector<pollfd> requests;
  if (room_for_strangers() > 0) requests.push_back({.fd = listener_.get(), .events = POLLIN});
  for (const Follower& follower : followers_) requests.push_back(follower.link.poll_request());
  for (const auto& [index, dial] : dials_) {
    if (dial.link) requests.push_back(dial.link->poll_request());
  }
  poll(requests.data(), requests.size(), static_cast<int>(longest.count()));
}

void HostTree::work(const Standing& own, const HostLink::Words& own_words, const std::set<int>& sought, Duration now) {
  hear_followers(own, now);
  const Duration pause = own.state == Standing::State::kRunning ? kBetweenDialsWhileRunning : kBetweenDialsWhileWaiting;
  std::optional<int> caller;
  for (const int index : std::views::keys(addresses_)) {
    if (caller || (index >= own.host.index && !sought.contains(index))) {
      dials_.erase(index);
      continue;
    }
    keep_dialling(index, now, pause);
    const std::unique_ptr<HostLink>& link = dials_.at(index).link;
    if (index > own.host.index || !link || link->state() != HostLink::State::kOpen) continue;
    link->say(own_words);
    caller = index;
  }
  if (caller != caller_) word_ = {};
  caller_ = caller;
}

void HostTree::keep_dialling(int index, Duration now, Duration pause) {
  Dial& dial = dials_[index];
  if (!dial.link) {
    if (now < dial.due_at) return;
    const comm::Address& address = addresses_.at(index);
    const auto start = std::chrono::steady_clock::now();
    errno = 0;
    const int socket = comm::dial(address.host, static_cast<uint16_t>(address.port));
    dial.found_nobody = dial.found_nobody || (socket < 0 && errno == ECONNREFUSED);
    const auto taken = std::chrono::duration_cast<Duration>(std::chrono::steady_clock::now() - start);
    dial.due_at = now + std::max(pause, kPausePerLookUp * taken);
    if (socket < 0) return;
    dial.link = std::make_unique<HostLink>(credentials_, socket, HostLink::End::kDialler, address.port, now);
  }
  HostLink& link = *dial.link;
  // Only a host that has been told of this one says anything.
  if (const std::optional<std::string> news = link.work(now, longest_silence_))
    word_ = Decision::parse(*news).value_or(Decision{Decision::Kind::kRefuse, {}, kLauncherOfOtherVersion});
  using enum HostLink::State;
  if (link.state() == kOpen || link.state() == kNobodyThere) dial.found_nobody = link.state() == kNobodyThere;
  if (link.state() == kTurnedAway && index == 0) objection_ = link.objection();
  if (link.has_ended()) dial.link.reset();
}

bool HostTree::answers(int index) const {
  const auto dial = dials_.find(index);
  return dial != dials_.end() && dial->second.link && dial->second.link->state() == HostLink::State::kOpen;
}

// They must not use up the descriptors.
int64_t HostTree::room_for_strangers() const {
  const auto is_stranger = [](const Follower& one) { return one.link.state() == HostLink::State::kOpening; };
  return comm::kMostStrangers - std::ranges::count_if(followers_, is_stranger);
}

void HostTree::hear_followers(const Standing& own, Duration now) {
  for (int64_t room = room_for_strangers(); room > 0; --room) {
    const int socket = accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC);
    if (socket < 0) break;
    followers_.push_back({HostLink(credentials_, socket, HostLink::End::kListener, port_, now)});
  }
  for (auto& [link, standing] : followers_) {
    if (const std::optional<std::string> news = link.work(now, longest_silence_)) {
      std::optional<Standing> said = Standing::parse(*news);
      standing = said ? std::make_unique<Standing>(*std::move(said)) : nullptr;
      if (!standing) link.turn_away(kLauncherOfOtherVersion);
      if (standing && standing->flags != own.flags) {
        link.turn_away(
            fmt::format("{} has {}, and {} has {}; give every host the same, and each job its own --master-port",
                        own.host.title(), own.flags, standing->host.title(), standing->flags));
      }
    }
    if (link.state() != HostLink::State::kTurnedAway) continue;
    const std::string warning = fmt::format("turned away a process at {}: {}", link.peer(), link.objection());
    if (warnings_.insert(warning).second) log::warn("{}", warning);
  }
  followers_.remove_if([](const Follower& follower) { return follower.link.has_ended(); });
}

// Of two launchers with one index, a member of the newer generation stays, or else the one that came later.
std::vector<const Standing*> HostTree::standings(const Standing& own) {
  std::map<int, std::pair<const Standing*, HostLink*>> seats;
  for (auto& [link, standing] : followers_) {
    if (!standing || standing->host.index <= own.host.index) continue;
    std::pair<const Standing*, HostLink*> other = {standing.get(), &link};
    auto& seated = seats.try_emplace(standing->host.index, other).first->second;
    if (seated == other) continue;
    const bool is_redial = seated.first->host.token == standing->host.token;
    const bool keeps_seat =
        !is_redial && seated.first->last.generation == generation_ && generation_ > standing->last.generation;
    if (!keeps_seat) std::swap(seated, other);
    // A member whose host has been rebooted seems to be there until it has been silent for long enough.
    if (is_redial || (keeps_seat && seated.second->heard_at() <= link.made_at())) continue;
    other.second->turn_away(fmt::format("{} has also come with --node-rank {}; give each host its own",
                                        seated.first->host.name, standing->host.index));
  }
  std::vector<const Standing*> all = {&own};
  for (const auto& [index, seated] : seats) all.push_back(seated.first);
  return all;
}

void HostTree::tell_followers(const HostLink::Words& words) {
  for (auto& [link, standing] : followers_) {
    if (standing) link.say(words);
  }
}

}  // namespace shardtune::launch
