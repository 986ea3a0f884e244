// A replica's way from one quorum to the next. What it does within one is in replica_step.cc.
#include "quorum/replica.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "base/json.h"
#include "base/log.h"
#include "base/quantity.h"
#include "optim/schedule.h"
#include "quorum/submit.h"
#include "quorum/transfers.h"

namespace shardtune::quorum {
namespace {

constexpr Duration kBetweenPolls{100};
constexpr Duration kQuietWait{3000};
constexpr Duration kLongestBackoff{1000};
constexpr int kTimeoutsToJoin = 3;
// Covers a lighthouse that still counts a dead member as alive.
constexpr Duration kLastQuorumMargin{10'000};

}  // namespace

Replica::Replica(ReplicaOptions options, const Trainee& trainee, comm::Group& ranks, Host& host, FaultInjector& faults,
                 State state)
    : options_(std::move(options)),
      trainee_(trainee),
      ranks_(ranks),
      host_(host),
      faults_(faults),
      outer_step_(trainee.optimizer, trainee.kernels, trainee.store),
      worker_kernels_(trainee.kernels.another()),
      state_(std::move(state)),
      quorum_client_(ranks, options_),
      reduction_(trainee.store, options_.map, *worker_kernels_, trainee.reduce_type, worker_, leaving_.get_token(),
                 [this](const Round& round) { inject_faults(FaultInjector::Phase::kReduce, round); }) {}

Commit Replica::attempt() {
  ask();
  if (std::exchange(begins_early_, false)) begin_early(next_share_);
  finished_ = !await_round();
  if (finished_) return {};
  asking_ = false;

  // A copy, since a commit asks for the next.
  const Round round = round_.get();
  if (round.own < 0) {
    const std::string refusal = fmt::format("turned away: the job at {} {}", options_.lighthouse.url(),
                                            round.plan.refusals.at(quorum_client_.identity().id));
    // One that has trained here has steps to save.
    if (established_) throw GaveUp("{}", refusal);
    throw InputError("{}", refusal);
  }
  if (round.plan.task == Plan::Task::kWait) {
    log::warn("no replica has a newer state to give, so this one goes back to step {}", host_.newest_checkpoint());
    state_ = host_.load_newest_checkpoint();
    return {};
  }
  record_members(round.plan);
  finished_ = round.plan.task == Plan::Task::kFinish;
  try {
    return finished_ ? Commit() : play(round);
  } catch (const AttemptFailed& failure) {
    recover(failure.what());
    return {};
  }
}

// The quorum, the connections, the healers' copies of the state and the reduction are all seen to beside the computing.
void Replica::ask() {
  if (std::exchange(asking_, true)) return;
  MemberStatus status = quorum_client_.identity();
  status.established = established_;
  status.started_ms = std::min(status.started_ms, eldest_started_ms_);
  status.state = state_;
  status.saved_step = host_.newest_checkpoint();
  status.participants = participants_;
  status.weight = weight_;
  status.share = next_share_.fraction();
  round_ = submit(worker_, [this, status] { return quorum_client_.meet(status, leaving_.get_token()); });
  serving_ = submit(worker_, [this, round = round_] { serve(round.get()); });
}

// Returns false if the replica holds the last step, and no quorum has come for it to pass that on.
bool Replica::await_round() {
  struct Status {
    bool ready;
    Clock::duration waited;
  };
  const bool holds_last_step = state_ && state_->step == options_.rules.steps;
  const Duration limit =
      holds_last_step ? std::min(options_.give_up, options_.timeout + kLastQuorumMargin) : options_.give_up;
  const Clock::duration quiet_until = waited_ + kQuietWait;
  std::set<std::string> told;
  for (Clock::time_point before = Clock::now();;) {
    const bool ready = round_.wait_for(kBetweenPolls) == std::future_status::ready;
    if (ready) round_.get();
    // Time in which the replica was frozen is no waiting.
    waited_ += std::min<Clock::duration>(Clock::now() - std::exchange(before, Clock::now()), 5 * kBetweenPolls);
    const std::vector<Status> all = ranks_.gather(Status{ready, waited_});
    const bool all_ready = std::ranges::all_of(all, &Status::ready);
    const bool too_long = all.front().waited > limit;
    if (all_ready && (!too_long || failures_ == 0)) return true;
    if (too_long && holds_last_step) return false;
    if (too_long) {
      throw GaveUp("gave up after {:.0f}s without a step (fault_tolerance.give_up): {}", seconds_in(all.front().waited),
                   ranks_.broadcast(all_ready ? last_failure_ : quorum_client_.obstacle()));
    }
    host_.stop_if_asked();
    if (ranks_.rank() > 0 || waited_ < quiet_until) continue;
    if (const auto [obstacle, is_new] = told.insert(quorum_client_.obstacle()); is_new)
      log::info("waiting: {}", *obstacle);
  }
}

void Replica::record_members(const Plan& plan) {
  const int64_t step = plan.front.step;
  const bool is_first = members_.empty();
  std::erase_if(members_, [&](const auto& member) {
    if (plan.place_of(member.first) >= 0) return false;
    log::info("lost {} after step {}", member.second, step);
    host_.record("loss", step, {{"replica", member.second}});
    return true;
  });
  for (const MemberStatus& member : plan.members) {
    if (!members_.emplace(member.id, member.name()).second) continue;
    if (!is_first) log::info("{} joined after step {}, with {}", member.name(), step, counted(member.ranks(), "rank"));
    host_.record("join", step, {{"replica", member.name()}, {"ranks", member.ranks()}});
  }
  if (is_first) {
    log::info("joined the job as {}, after step {}; it has {}", options_.name, step,
              counted(std::ssize(members_), "replica"));
  }
  for (const auto& [id, difference] : plan.refusals) {
    // A stranger may be in every quorum.
    if (!refused_.insert(id).second) continue;
    const std::string name = MemberStatus{.id = id}.name();
    log::warn("turned {:?} away: this job {}", name, difference);
    host_.record("refusal", step, {{"replica", name}, {"reason", difference}});
  }
  std::erase_if(refused_, [&](const std::string& id) { return !plan.refusals.contains(id); });
}

Commit Replica::play(const Round& round) {
  const Plan& plan = round.plan;
  together(round, [] {});
  if (state_ != plan.front) heal(round);
  if (plan.task == Plan::Task::kHeal) {
    together(round, [&] { serving_.get(); }, /*needs_link=*/false);
    return {};
  }

  const bool syncs_each_step = trainee_.optimizer.sync == optim::Sync::kEveryStep;
  std::vector<step::Totals> steps = syncs_each_step ? take_step(round) : take_interval(round);
  const State made = plan.state_after(plan.front.step + std::ssize(steps));
  state_ = made;
  established_ = true;
  eldest_started_ms_ = std::ranges::min(plan.members, {}, &MemberStatus::started_ms).started_ms;
  failures_ = 0;
  last_failure_.clear();
  waited_ = {};
  participants_ = plan.everyone;
  begins_early_ = syncs_each_step && made.step < options_.rules.steps;
  faults_.reach(FaultInjector::Phase::kUpdate, made.step);
  // At once, so that the lighthouse does not take a long validation for straggling.
  ask();
  return {std::move(steps), made.lineage, round.link->members(), std::exchange(attempts_, 0), figures_};
}

void Replica::recover(const std::string& reason) {
  if (anyone(reduction_.abandon())) computed_.reset();
  settle();
  if (std::exchange(last_failure_, reason) != reason && !options_.wants_to_stop()) {
    const int64_t step = round_.get().plan.front.step;
    log::info("step {} will be tried again: {}", step + 1, reason);
    host_.record("retry", step, {{"reason", reason}});
  }
  if (anyone(holds_up_the_job(round_.get().plan))) {
    throw GaveUp(
        "cannot join the job: {}; every replica must reach every other at any port, on the interface that leads to the "
        "lighthouse or that GLOO_SOCKET_IFNAME names",
        reason);
  }
  const Duration backoff = std::min(failures_++ * Duration(50), kLongestBackoff);
  std::this_thread::sleep_for(backoff);
  waited_ += backoff;
}

// A newcomer that reaches the lighthouse but not its peers would spoil every attempt, until all gave up.
bool Replica::holds_up_the_job(const Plan& plan) {
  if (failing_.team != plan.everyone) failing_ = {plan.everyone, Clock::now()};
  return ++failing_.times >= kTimeoutsToJoin && Clock::now() - failing_.since > kTimeoutsToJoin * options_.timeout &&
         !established_ && std::ranges::any_of(plan.members, &MemberStatus::established);
}

std::optional<State> Replica::settle() {
  if (std::exchange(within_interval_, false)) outer_step_.roll_back();
  return state_;
}

void Replica::serve(const Round& round) {
  const Plan& plan = round.plan;
  if (!round.link || !round.link->is_whole()) return;
  if (plan.healers.empty() || !std::ranges::binary_search(plan.holders, round.own)) return;
  const std::stop_callback leave(leaving_.get_token(), [&] { round.link->break_off("this replica has left"); });
  send_state(trainee_.store, *worker_kernels_, *round.link, plan,
             [&] { inject_faults(FaultInjector::Phase::kServe, round); });
}

void Replica::heal(const Round& round) {
  const Clock::time_point start = Clock::now();
  const Plan& plan = round.plan;
  const int source = plan.source_for(round.own, ranks_.rank());
  host_.finish_checkpoint();
  computed_.reset();
  participants_ = {};
  next_share_ = {};
  bool has_changed = false;
  int64_t bytes = 0;
  try {
    const auto receive = [&] {
      bytes = receive_state(trainee_.store, trainee_.kernels, *round.link, plan, [&] {
        has_changed = true;
        inject_faults(FaultInjector::Phase::kHeal, round);
      });
    };
    together(round, receive, /*needs_link=*/false);
  } catch (const AttemptFailed&) {
    if (anyone(has_changed)) state_.reset();
    throw;
  }
  trainee_.store.adopt_master_weights();
  state_ = plan.front;
  attempts_ = 0;
  host_.healed_to(plan.front);

  const std::vector<int64_t> by_rank = ranks_.gather(bytes);
  bytes = std::accumulate(by_rank.begin(), by_rank.end(), int64_t{0});
  const double seconds = seconds_in(Clock::now() - start);
  const std::string from = plan.members[source].name();
  log::info("healed to step {} from {}: {} in {:.2f}s", plan.front.step, from, format_bytes(bytes), seconds);
  host_.record("heal", plan.front.step, {{"from", from}, {"bytes", bytes}, {"seconds", seconds}});
}

// Runs this rank's `action`. If it fails on any rank, all throw AttemptFailed.
void Replica::together(const Round& round, const std::function<void()>& action, bool needs_link) {
  enum Outcome : uint8_t { kFine, kFailed, kKnowsWhoWasLost };
  std::string reason;
  try {
    if (needs_link) round.link->check();
    action();
  } catch (const AttemptFailed& failure) {
    reason = failure.what();
    // Before the gather, as the other ranks may be waiting for a peer.
    quorum_client_.give_up(round, reason);
  }
  const std::vector<Outcome> outcomes = ranks_.gather(reason.empty()                  ? kFine
                                                      : round.link->lost_member() < 0 ? kFailed
                                                                                      : kKnowsWhoWasLost);
  const auto worst = std::ranges::max_element(outcomes);
  if (*worst == kFine) return;
  reason = ranks_.broadcast(reason, static_cast<int>(worst - outcomes.begin()));
  quorum_client_.give_up(round, reason);
  throw AttemptFailed("{}", reason);
}

bool Replica::anyone(bool mine) { return std::ranges::count(ranks_.gather(char{mine}), 1) > 0; }

void Replica::inject_faults(FaultInjector::Phase phase, const Round& round) {
  if (!faults_.reach(phase, round.plan.front.step + 1)) return;
  round.link->break_off("fault injection dropped the attempt");
  round.link->check();
}

double Replica::rate_of(int64_t step) const {
  return optim::learning_rate(trainee_.optimizer, step, options_.rules.steps);
}

}  // namespace shardtune::quorum
