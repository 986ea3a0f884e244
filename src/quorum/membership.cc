#include "quorum/membership.h"

#include <fmt/format.h>

#include <algorithm>

namespace shardtune::quorum {

void Membership::heard_from(const std::string& id, Time now) { records_[id].last_heard = now; }

void Membership::join(const Member& member, Time now) {
  Record& record = records_[member.id];
  record.joined = now;
  record.member = member;
}

bool Membership::was_in_last_quorum(const std::string& id) const {
  return std::ranges::binary_search(last_.members, id, {}, &Member::id);
}

Membership::Decision Membership::decide(Time now) const {
  int64_t alive = 0;
  int64_t joined = 0;
  int64_t returned = 0;
  Time earliest = now;
  std::string_view straggler;
  for (const auto& [id, record] : records_) {
    if (!is_alive(record, now)) continue;
    ++alive;
    if (!record.joined) {
      straggler = id;
      continue;
    }
    ++joined;
    returned += was_in_last_quorum(id) ? 1 : 0;
    earliest = std::min(earliest, *record.joined);
  }

  // A quorum that shrank to nobody must not be issued over and over.
  if (returned > 0 && returned == std::ssize(last_.members)) return {true, "all of the last quorum have asked again"};
  if (joined < rules_.min_replicas) {
    return {false, fmt::format("{} of {} live replicas have asked, and --min_replicas is {}", joined, alive,
                               rules_.min_replicas)};
  }
  if (joined <= alive / 2) {
    return {false, fmt::format("{} of {} live replicas have asked, which is no majority", joined, alive)};
  }
  const bool awaits_start = last_.id == 0 && joined < rules_.start_replicas;
  if (joined == alive && !awaits_start) return {true, "all live replicas have asked"};
  const std::chrono::duration<double> left = earliest + rules_.join_timeout - now;
  if (left.count() <= 0) return {true, "--join_timeout_ms has passed"};
  if (awaits_start) {
    return {false, fmt::format("{} have asked, and --start_replicas is {}; waiting up to {:.1f}s more", joined,
                               rules_.start_replicas, left.count())};
  }
  return {false, fmt::format("{} of {} live replicas have asked; waiting up to {:.1f}s more for {}{}", joined, alive,
                             left.count(), straggler, alive - joined > 1 ? " and others" : "")};
}

std::optional<Quorum> Membership::advance(Time now) {
  if (!decide(now).ready) return std::nullopt;
  std::vector<Member> members;
  for (auto& [id, record] : records_) {
    if (record.joined && is_alive(record, now)) members.push_back(record.member);
    record.joined.reset();
  }
  if (last_.id > 0 && std::ranges::any_of(members, &Member::shrink_only))
    std::erase_if(members, [&](const Member& member) { return !was_in_last_quorum(member.id); });

  const bool is_new = last_.id == 0 || !std::ranges::equal(members, last_.members, {}, &Member::id, &Member::id) ||
                      std::ranges::any_of(members, [](const Member& member) { return member.commit_failures > 0; });
  last_ = {last_.id + (is_new ? 1 : 0), std::move(members)};
  return last_;
}

void Membership::forget_the_dead(Time now) {
  const Duration kept = rules_.heartbeat_timeout + std::chrono::minutes(1);
  std::erase_if(records_,
                [&](const auto& entry) { return !entry.second.joined && now - entry.second.last_heard > kept; });
}

}  // namespace shardtune::quorum
