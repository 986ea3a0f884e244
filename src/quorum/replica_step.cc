// What a replica does within a quorum, once it holds the front: compute, reduce, vote, update.
#include <algorithm>
#include <cmath>

#include "base/json.h"
#include "base/log.h"
#include "quorum/replica.h"

namespace shardtune::quorum {
namespace {

// Leaves a step between two passes.
struct Pointless : std::exception {};

// Whether the round has this replica compute `share` of the step after `state`.
bool participates(const Round& round, const std::optional<State>& state, const Share& share) {
  return round.link && state == round.plan.front && round.plan.share_of(round.own) == share;
}

objective::Figures sum_over_members(Link& link, const objective::Figures& own) {
  std::vector<objective::Figures> all;
  for (const std::vector<objective::Figures>& of_member : link.gather(std::vector{own}))
    all.push_back(of_member.front());
  return objective::Figures::sum(all);
}

}  // namespace

std::vector<step::Totals> Replica::take_step(const Round& round) {
  const int64_t step = round.plan.front.step + 1;
  const Share share = round.plan.share_of(round.own);
  participants_ = share.count() > 0 ? round.plan.participant_team : Team();
  if (host_.begins_round(step)) share_completions(round, share);
  compute(share);
  together(round, [&] { serving_.get(); });
  if (!computed_) report_bug("a share that is dropped only when the link breaks", std::source_location::current());
  const Computed computed = *computed_;
  computed_.reset();
  Vote own{computed.totals, measure_pace(computed)};
  // Here the others wait for a slow save within the step, which has no time limit as a quorum does.
  host_.finish_checkpoint();
  reduce(round, 1);
  own.totals.grad_norm = trainee_.store.gradient_norm();
  if (const std::optional<objective::Figures>& figures = trainee_.stepper.figures())
    together(round, [&] { figures_ = sum_over_members(*round.link, *figures); });
  std::vector<Pace> paces;
  const step::Totals totals = vote(round, {own}, paces).front();
  trainee_.stepper.commit(totals, trainee_.optimizer, step, rate_of(step));
  record_share(computed, step);
  // Every member that commits does the same, and so can begin its next share before a quorum confirms it.
  rebalance(paces);
  weight_ = paces[round.own].weight;
  next_share_ = {round.own, weights_of(paces)};
  return {totals};
}

// The same on all ranks, since each may be the one that tells another replica.
Pace Replica::measure_pace(const Computed& computed) {
  const Clock::time_point now = Clock::now();
  speedometer_.add(computed.totals.tokens, seconds_in(computed.time),
                   seconds_in(now - std::exchange(measured_at_, now)));
  return {ranks_.size(), weight_, ranks_.gather(speedometer_.speed()).front()};
}

// Even shares follow from the number of replicas, which is logged anyway.
void Replica::record_share(const Computed& computed, int64_t step) {
  const Share& share = computed.share;
  if (share.count() == 0) return;
  const Share before = std::exchange(recorded_share_, share);
  if (share.fraction() == before.fraction() || (share.is_even() && before.is_even())) return;
  log::info("from step {} on, this replica computes {:.3g}% of the tokens", step, 100 * share.fraction());
  host_.record("share", step,
               {{"share", share.fraction()}, {"samples", computed.totals.samples}, {"ranks", ranks_.size()}});
}

// Does what it can of the next step while the quorum is on its way.
void Replica::begin_early(const Share& share) {
  if (state_ && host_.begins_round(state_->step + 1)) {
    host_.sample(state_->step + 1, share);
  } else {
    compute(share);
  }
}

// Advantages and the loss's divisor are of the whole step, so every member needs every completion.
void Replica::share_completions(const Round& round, const Share& share) {
  const int64_t step = round.plan.front.step + 1;
  // Another member may now sample what a lost one did, and a reward need not give the same twice.
  computed_.reset();
  const std::string own = host_.sample(step, share);
  std::vector<std::string> shares;
  together(round, [&] {
    serving_.get();
    shares = round.link->gather_texts(own);
  });
  host_.accept(step, shares);
}

// Keeps what it has, if an attempt failed before its reduction and the share is the same.
void Replica::compute(const Share& share) {
  if (!state_ || (computed_ && computed_->share == share)) return;
  computed_.reset();
  ++attempts_;
  const int64_t step = state_->step + 1;
  const Clock::time_point start = Clock::now();
  faults_.reach(FaultInjector::Phase::kForward, step);
  const std::vector<unit::Sample> samples = host_.samples_of(step);
  const auto between_passes = [&](int64_t done, int64_t passes) {
    if (done == passes) return;
    host_.stop_if_asked();
    if (anyone(is_pointless(share))) throw Pointless();
  };
  Reduction::Occasion occasion;
  if (options_.overlap) {
    occasion = [round = round_, state = state_, share] {
      return participates(round.get(), state, share) ? &round.get() : nullptr;
    };
  }
  const auto run = [&] {
    const step::Totals totals = compute_share(share, samples, between_passes);
    computed_ = {share, totals, Clock::now() - start};
  };
  try {
    reduction_.accompany(run, occasion);
  } catch (const Pointless&) {
    return;
  }
}

// An exact step has the same micro-batches whoever computes them, so those are shared out whole.
step::Totals Replica::compute_share(const Share& share, std::span<const unit::Sample> samples,
                                    const step::Stepper::PassListener& between_passes) {
  step::Stepper& stepper = trainee_.stepper;
  if (!stepper.is_exact()) return stepper.compute_part(share.balanced(samples), samples, between_passes);
  return stepper.compute_micro_batches(samples, share.choose(stepper.micro_batch_rows(samples)), between_passes);
}

// Whether it is known by now that the samples will be partitioned again.
bool Replica::is_pointless(const Share& share) const {
  if (round_.wait_for(Duration(0)) != std::future_status::ready) return false;
  const Round& round = round_.get();
  return !participates(round, state_, share) ||
         std::ranges::count(round.plan.participants, round.link->lost_member()) > 0;
}

std::vector<step::Totals> Replica::take_interval(const Round& round) {
  const int64_t every = trainee_.optimizer.sync_every;
  const int64_t done = round.plan.front.step;
  const int64_t last = std::min((done / every + 1) * every, options_.rules.steps);
  const Share share = round.plan.share_of(round.own);
  step::Stepper& stepper = trainee_.stepper;
  const auto go_on = [&](int64_t /*done*/, int64_t /*passes*/) {
    host_.stop_if_asked();
    together(round, [] {});
  };

  together(round, [&] { serving_.get(); });
  host_.finish_checkpoint();
  ++attempts_;
  outer_step_.begin_interval();
  within_interval_ = true;
  std::vector<Vote> ballot;
  for (int64_t step = done + 1; step <= last; ++step) {
    faults_.reach(FaultInjector::Phase::kForward, step);
    const std::vector<unit::Sample> samples = host_.samples_of(step);
    const std::vector<unit::Sample> own = share.in_turn(samples);
    step::Totals& totals = ballot.emplace_back().totals;
    if (own.empty()) continue;
    totals = stepper.compute(own, go_on);
    stepper.commit(totals, trainee_.optimizer, step, rate_of(step));
    totals.loss *= stepper.count(own) / stepper.count(samples);
  }
  outer_step_.compute_gradient();
  reduce(round, 1 / static_cast<float>(share.count()));
  std::vector<Pace> paces;
  std::vector<step::Totals> totals = vote(round, ballot, paces);
  next_share_ = share;
  within_interval_ = false;
  outer_step_.apply();
  return totals;
}

void Replica::reduce(const Round& round, float scale) {
  together(round, [&] { reduction_.finish(round, trainee_.kernels.mark(), scale); });
}

// A replica sends its ballot only once all its ranks hold the whole sum, and commits only once all its ranks hold every
// ballot. Returns the totals of each step over all replicas, and gives the members' `paces`.
std::vector<step::Totals> Replica::vote(const Round& round, const std::vector<Vote>& ballot, std::vector<Pace>& paces) {
  std::vector<step::Totals> sums(ballot.size());
  together(round, [&] {
    inject_faults(FaultInjector::Phase::kVote, round);
    const std::vector<std::vector<Vote>> ballots = round.link->gather(ballot);
    for (const std::vector<Vote>& other : ballots) paces.push_back(other.back().pace);
    for (size_t i = 0; i < sums.size(); ++i) {
      std::vector<step::Totals> parts;
      parts.reserve(ballots.size());
      for (const std::vector<Vote>& other : ballots) parts.push_back(other[i].totals);
      sums[i] = add_up(parts, round.plan.front.step + 1 + static_cast<int64_t>(i));
    }
    inject_faults(FaultInjector::Phase::kVerdict, round);
  });
  return sums;
}

step::Totals Replica::add_up(const std::vector<step::Totals>& parts, int64_t step) const {
  step::Totals sum;
  double workers = 0;
  for (const step::Totals& part : parts) {
    sum = {sum.loss + part.loss, sum.grad_norm + part.grad_norm, sum.samples + part.samples, sum.tokens + part.tokens,
           sum.trained_tokens + part.trained_tokens};
    workers += part.samples > 0 ? 1 : 0;
  }
  if (const int64_t samples = std::ssize(host_.samples_of(step)); sum.samples != samples)
    throw AttemptFailed("the replicas computed {} samples of {}", sum.samples, samples);
  if (trainee_.optimizer.sync != optim::Sync::kEveryStep) {
    sum.grad_norm /= workers;
    return sum;
  }
  // Each took the norm of the same sum.
  sum.grad_norm = parts.front().grad_norm;
  const auto agrees = [&](const step::Totals& part) {
    return part.grad_norm == sum.grad_norm || (std::isnan(part.grad_norm) && std::isnan(sum.grad_norm));
  };
  if (!std::ranges::all_of(parts, agrees)) throw AttemptFailed("the replicas' sums of the gradient differ");
  return sum;
}

}  // namespace shardtune::quorum
