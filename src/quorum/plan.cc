#include "quorum/plan.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <tuple>

#include "base/quantity.h"
#include "crypto/sha256.h"
#include "quorum/pace.h"

namespace shardtune::quorum {
namespace {

using Statuses = std::vector<MemberStatus>;

std::string short_hash(std::string_view text) {
  crypto::Sha256 hash;
  hash.add(text);
  return hash.finish().substr(0, 32);
}

Team team_of(const Statuses& members, const std::vector<int>& places) {
  std::string ids;
  for (const int place : places) ids += members[place].id + "\n";
  return {short_hash(ids), std::ssize(places)};
}

// No two quorums have the same, whatever ids a lighthouse gives them.
std::string attempt_name(const Statuses& members) {
  std::string requests;
  for (const MemberStatus& member : members) requests += fmt::format("{} {}\n", member.id, member.request_id);
  return short_hash(requests);
}

// A member whose settings are the job's. Those who have trained outweigh any newcomers. Among newcomers more outweigh
// fewer, but not among established members: a majority of newcomers gets a quorum of its own if a step outlasts the
// join timeout. Then whoever was there first decides.
const MemberStatus& job_example(const Statuses& statuses) {
  struct Party {
    const MemberStatus* example;
    std::tuple<bool, int, int64_t> weight;
  };
  // Whoever cannot prove the secret can claim anything, and must not be able to end a job that runs.
  const bool job_runs =
      std::ranges::any_of(statuses, [](const MemberStatus& s) { return s.established && s.foreign.empty(); });
  std::vector<Party> parties;
  for (const MemberStatus& one : statuses) {
    if (job_runs && !one.foreign.empty()) continue;
    auto party = std::ranges::find_if(parties, [&](const Party& other) {
      return other.example->foreign == one.foreign && other.example->settings == one.settings;
    });
    if (party == parties.end()) party = parties.insert(party, {&one, {false, 0, -one.started_ms}});
    auto& [has_trained, votes, seniority] = party->weight;
    has_trained = has_trained || one.established;
    votes = has_trained ? 0 : votes + 1;
    seniority = std::max(seniority, -one.started_ms);
  }
  return *std::ranges::max_element(parties, {}, &Party::weight)->example;
}

std::string difference(const MemberStatus& job, const MemberStatus& newcomer) {
  if (!job.foreign.empty()) return job.foreign;
  if (!newcomer.foreign.empty()) return "has another secret or protocol";
  const auto [theirs, own] = std::ranges::mismatch(job.settings, newcomer.settings);
  if (theirs == job.settings.end() || own == newcomer.settings.end() || theirs->name != own->name)
    return "has other recipe keys; install the same shardtune everywhere";
  return fmt::format("has {}; start every replica with the same recipe and files",
                     theirs->is_digest ? "other " + theirs->name
                                       : fmt::format("{} {}, not {}", theirs->name, theirs->value, own->value));
}

std::optional<State> front_of(const Statuses& members) {
  std::map<std::pair<int64_t, std::string>, int> holders;
  for (const MemberStatus& member : members) {
    if (member.state) ++holders[{member.state->step, member.state->lineage}];
  }
  if (holders.empty()) return std::nullopt;
  const auto front = std::ranges::max_element(
      holders, {}, [](const auto& entry) { return std::pair(entry.first.first, entry.second); });
  return State{front->first.first, front->first.second};
}

// Those of `places` who make up a whole team, if any do.
std::vector<int> whole_team(const Statuses& members, const std::vector<int>& places, Team MemberStatus::* team) {
  std::map<std::string, std::vector<int>> present;
  for (const int place : places) {
    const auto& [name, size] = members[place].*team;
    std::vector<int>& so_far = present[name];
    so_far.push_back(place);
    if (std::ssize(so_far) == size) return so_far;
  }
  return {};
}

std::vector<int64_t> claimed_weights(const Statuses& members, const std::vector<int>& places) {
  std::vector<Pace> paces;
  paces.reserve(places.size());
  for (const int place : places) paces.push_back({members[place].ranks(), members[place].weight});
  return weights_of(paces);
}

}  // namespace

Plan Plan::make(Statuses statuses, const PlanRules& rules) {
  Plan plan;
  const MemberStatus job = job_example(statuses);
  for (MemberStatus& one : statuses) {
    if (one.foreign.empty() && job.foreign.empty() && one.settings == job.settings) {
      plan.members.push_back(std::move(one));
    } else {
      plan.refusals[one.id] = difference(job, one);
    }
  }

  const Statuses& members = plan.members;
  const std::optional<State> front = front_of(members);
  plan.front = front.value_or(State());
  std::vector<int> all(members.size());
  std::iota(all.begin(), all.end(), 0);
  for (const int place : all) {
    const MemberStatus& member = members[place];
    (member.state == plan.front ? plan.holders : plan.healers).push_back(place);
    const bool has_newer_checkpoint = !front || member.saved_step > front->step;
    if (!member.state && has_newer_checkpoint) plan.reloaders.push_back(place);
  }
  if (!plan.reloaders.empty()) {
    plan.obstacle = fmt::format("{} goes back to its checkpoint", members[plan.reloaders.front()].name());
    return plan;
  }
  if (plan.front.step < rules.steps && std::ssize(members) < rules.min_replicas) {
    plan.obstacle = fmt::format("the quorum has {}, and fault_tolerance.min_replicas is {}",
                                counted(std::ssize(members), "replica"), rules.min_replicas);
    return plan;
  }

  const Task after_last_step = plan.healers.empty() ? Task::kFinish : Task::kHeal;
  plan.task = plan.front.step < rules.steps ? Task::kStep : after_last_step;
  // The last step's participants have begun their shares of this one, so the samples are partitioned anew only if one
  // of them is lost.
  plan.participants = rules.trains_apart ? all : whole_team(members, plan.holders, &MemberStatus::participants);
  if (plan.participants.empty()) plan.participants = plan.holders;
  plan.weights = rules.trains_apart ? std::vector<int64_t>(all.size(), 1) : claimed_weights(members, plan.participants);
  plan.participant_team = team_of(members, plan.participants);
  plan.everyone = team_of(members, all);
  const bool still_linked = whole_team(members, all, &MemberStatus::link) == all;
  plan.link = still_linked ? members.front().link : Team{attempt_name(members), std::ssize(members)};
  return plan;
}

int Plan::place_of(const std::string& id) const {
  const auto member = std::ranges::find(members, id, &MemberStatus::id);
  return member == members.end() ? -1 : static_cast<int>(member - members.begin());
}

Share Plan::share_of(int place) const {
  const auto own = std::ranges::find(participants, place);
  return own == participants.end() ? Share() : Share{static_cast<int>(own - participants.begin()), weights};
}

int Plan::source_for(int healer, int rank) const {
  return holders[(std::ranges::find(healers, healer) - healers.begin() + rank) % holders.size()];
}

State Plan::state_after(int64_t step) const { return {step, short_hash(front.lineage + attempt_name(members))}; }

}  // namespace shardtune::quorum
