#include "launch/roll.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/quantity.h"
#include "comm/silence.h"

namespace shardtune::launch {
namespace {

using State = Standing::State;
using Verdict = Decision::Kind;
using Standings = std::vector<const Standing*>;

std::string name_absent(const Standings& present, int hosts) {
  std::vector<int> absent;
  for (int index = 0; index < hosts; ++index) {
    if (!std::ranges::binary_search(present, index, {}, [](const Standing* one) { return one->host.index; }))
      absent.push_back(index);
  }
  return "host" + comm::name_ranks(absent).substr(std::string_view("rank").size());
}

// The lowest member of `roll` that is in this state since.
const Standing* first_in(State state, const Standings& present, const Roll& roll) {
  const auto found =
      std::ranges::find_if(present, [&](const Standing* one) { return one->state == state && one->last.is(roll); });
  return found == present.end() ? nullptr : *found;
}

std::optional<Decision> end_of_run(const Standings& present, const Roll& last) {
  if (const Standing* mistaken = last.generation == 0 ? first_in(State::kMistaken, present, last) : nullptr)
    return Decision{Verdict::kRefuse, last, fmt::format("{}: {}", mistaken->host.title(), mistaken->error)};
  if (first_in(State::kFinished, present, last) != nullptr) return Decision{Verdict::kFinish, last};
  if (const Standing* failed = first_in(State::kFailed, present, last))
    return Decision{Verdict::kFail, last, fmt::format("the run ended on {}: {}", failed->host.title(), failed->error)};
  return std::nullopt;
}

// A host that still waits may not have heard of the roll yet.
bool takes_part(const Standing& one, const Roll& roll) {
  if (one.state == State::kRunning) return one.last.is(roll);
  return one.last.generation < roll.generation && roll.has(one.host);
}

struct Vote {
  bool is_won = false;
  bool is_complete = false;
};

Vote count_votes(const Standings& present, const Roll& last, const std::set<int>& gone) {
  std::vector<bool> is_here;
  for (const Host& member : last.hosts) {
    const auto found = std::ranges::find(present, member.index, [](const Standing* one) { return one->host.index; });
    // One that has taken a member's place shows that the member is gone, but knows nothing of later generations.
    if (found == present.end() ? !gone.contains(member.index) : (*found)->host.token == member.token)
      is_here.push_back(found != present.end());
  }
  const int64_t here = std::count(is_here.begin(), is_here.end(), true);
  const int64_t absent = std::ssize(is_here) - here;
  return {.is_won = here > absent || (here > 0 && here == absent && is_here.front()), .is_complete = absent == 0};
}

Roll next_roll(const Standings& present, const Roll& last) {
  const bool was_refused = first_in(State::kRefused, present, last) != nullptr;
  Roll next{.generation = last.generation + 1,
            .meeting = present.front()->meeting,
            .restarts = last.restarts,
            .ranks_before = was_refused ? last.ranks_before : last.ranks()};
  std::vector<std::string> newcomers;
  for (const Standing* one : present) {
    next.hosts.push_back(one->host);
    if (last.has(one->host)) continue;
    next.newcomers.insert(one->host.index);
    newcomers.push_back(one->host.title());
  }
  if (last.generation == 0) return next;

  const Standing* loss = first_in(State::kLostOwnRank, present, last);
  if (loss == nullptr) loss = first_in(State::kLostPeer, present, last);
  // A generation that was refused has logged nothing of its own cause.
  if (loss != nullptr) {
    ++next.restarts;
    next.cause = loss->error;
  } else if (!newcomers.empty()) {
    const std::string earlier = was_refused && last.newcomers.empty() ? last.cause + "; then " : "";
    next.cause = fmt::format("{}{} returned", earlier, fmt::join(newcomers, " and "));
  } else {
    const bool is_retry = was_refused && (last.newcomers.empty() || next.hosts.size() == last.hosts.size());
    next.cause = is_retry ? last.cause : "a host returned, but did not stay";
  }
  return next;
}

// All that are present wait, and there has been a generation.
Decision decide_to_go_on(const Attendance& attendance, const Standings& present, const Roll& last, const Seat& seat) {
  const auto wait = [&](const std::string& why) {
    return Decision{Verdict::kWait, last, fmt::format("{}, since {}", name_absent(present, seat.hosts), why)};
  };
  const Vote vote = count_votes(present, last, attendance.gone);
  if (!vote.is_complete && !attendance.is_settled) return {Verdict::kWait, last};
  if (!vote.is_won) return wait("too few hosts are here to be sure that the others have not gone on");
  if (std::ssize(present) < seat.fewest_hosts)
    return wait(fmt::format("--nnodes asks for at least {}", counted(seat.fewest_hosts, "host")));

  Roll next = next_roll(present, last);
  const Standing* refused = first_in(State::kRefused, present, last);
  if (refused != nullptr && next.hosts == last.hosts) {
    if (std::ssize(present) == seat.hosts) return {Verdict::kRefuse, last, refused->error};
    if (!attendance.may_retry) return wait("the run cannot go on with the rest: " + refused->error);
  }
  return {Verdict::kRun, std::move(next)};
}

}  // namespace

std::string Host::title() const { return fmt::format("host {} ({})", index, name); }

// Its first host has made it, and makes no other of that generation.
bool Roll::is(const Roll& other) const {
  return generation == other.generation && (generation == 0 || hosts.front().token == other.hosts.front().token);
}

bool Roll::has(const Host& host) const { return std::ranges::count(hosts, host.token, &Host::token) > 0; }

int Roll::ranks() const { return first_rank_of({.index = std::numeric_limits<int>::max()}); }

int Roll::first_rank_of(const Host& host) const {
  int rank = 0;
  for (const Host& member : hosts) rank += member.index < host.index ? member.ranks : 0;
  return rank;
}

const Roll& newest_roll(const Attendance& attendance) {
  return std::ranges::max(attendance.present, {}, [](const Standing* one) { return one->last.generation; })->last;
}

Decision decide(const Attendance& attendance, const Seat& seat) {
  const Roll& last = newest_roll(attendance);
  if (std::optional<Decision> end = end_of_run(attendance.present, last)) return *std::move(end);

  Standings present = attendance.present;
  const auto is_leaving = [](const Standing* one) { return one->state != State::kRunning && !one->waits(); };
  if (is_leaving(present.front())) return {Verdict::kWait, last};
  std::erase_if(present, is_leaving);

  const auto runs = [&](const Standing* one) { return takes_part(*one, last); };
  if (std::ranges::all_of(present, runs)) return {Verdict::kRun, last};
  if (std::ranges::any_of(present, [&](const Standing* one) { return !one->waits() || runs(one); }))
    return {Verdict::kRegroup, last};
  if (last.generation > 0) return decide_to_go_on(attendance, present, last, seat);

  // A host that has just been started cannot tell a new run from one that is cut off from it.
  if (std::ssize(present) == seat.hosts) return {Verdict::kRun, next_roll(present, last)};
  return {Verdict::kWait, last,
          (seat.index == 0 ? name_absent(present, seat.hosts) : "host 0") +
              "; check that every host is up and was started with this --master-addr, and that the port is open"};
}

}  // namespace shardtune::launch
