#include "train/sampling_rounds.h"

#include <algorithm>
#include <array>
#include <ranges>

#include "base/log.h"
#include "base/quantity.h"
#include "base/random.h"
#include "data/prompt.h"
#include "objective/grpo.h"

namespace shardtune::training {
namespace {

constexpr int64_t kRoundsShown = 50;
constexpr int64_t kGroupsShown = 4;
constexpr int64_t kBarrenRounds = 5;  // In a row, before a warning.

// The carried values hold, for each of these figures, whether the round has it and its value. Each completion then has
// room for its advantage, how many tokens it has and how many are trained, its tokens, and their log-probabilities.
constexpr std::array kCarriedFigures = {"reward", "reward_std", "no_signal", "completion_tokens", "cut_off", "entropy"};
constexpr int64_t kFiguresFloats = 2 * kCarriedFigures.size();
enum CarriedField : uint8_t { kAdvantage, kLength, kTrainedLength, kCarriedFields };

int64_t floats_of_a_completion(const objective::ObjectiveOptions& objective) {
  return kCarriedFields + 2 * objective.max_tokens;
}

void leave_untrained(unit::OwnedSequence& sequence) { std::ranges::fill(sequence.labels, data::kUntrained); }

}  // namespace

int64_t SamplingRounds::carried_floats(const PreparedRun& run) {
  const objective::ObjectiveOptions& objective = run.plan.objective;
  if (objective.steps_per_round() == 1) return 0;
  return kFiguresFloats + run.plan.length.batch * objective.completions() * floats_of_a_completion(objective);
}

SamplingRounds::SamplingRounds(const PreparedRun& run, planning::Engine& engine, comm::Group& group,
                               reward::Rewards* rewards, std::function<void()> between_passes)
    : run_(run), engine_(engine), sampler_(run, engine, group, rewards, std::move(between_passes)) {}

std::string SamplingRounds::sample(int64_t step, const quorum::Share& share) {
  const auto start = std::chrono::steady_clock::now();
  if (std::exchange(step_, step) != step) {
    groups_.clear();
    spent_ = {};
  }
  const int64_t prompts = std::ssize(run_.order.samples(round_of(step)));
  // Nobody knows how long a completion will be.
  const std::vector<int64_t> places = share.choose(std::vector<int64_t>(prompts, 1));
  std::vector<int64_t> missing = places;
  std::erase_if(missing, [&](int64_t place) { return groups_.contains(place); });
  groups_.merge(sampler_.sample(round_of(step), missing));
  spent_ += std::chrono::steady_clock::now() - start;
  SampledGroups own;
  for (const int64_t place : places) own[place] = groups_.at(place);
  return to_bytes(own);
}

void SamplingRounds::accept(int64_t step, std::span<const std::string> shares) {
  const std::vector<int64_t> indices = run_.order.samples(round_of(step));
  step_ = step;
  groups_.clear();
  for (const std::string& share : shares) groups_.merge(groups_from(share));
  expect(groups_.size() == indices.size(), "a group for every prompt");

  const std::vector<double> all_advantages = advantages();
  texts_.clear();
  for (const auto& [place, group] : groups_) {
    for (const Rollout& rollout : group.rollouts) {
      const auto advantage = static_cast<float>(all_advantages[texts_.size()]);
      texts_.push_back({unit::OwnedSequence::of(run_.data.train[indices[place]].input_ids, rollout.tokens),
                        rollout.log_probs, advantage});
      const bool is_masked = objective_.name == objective::Loss::kGrpo && objective_.mask_truncated;
      if (is_masked && rollout.is_cut_off) leave_untrained(texts_.back().sequence);
    }
  }
  if (objective_.steps_per_round() > 1) carry();
}

void SamplingRounds::warn_if_nothing_is_learnt(int64_t step) {
  if (objective_.name != objective::Loss::kGrpo || !begins_round(step)) return;
  const bool has_signal = std::ranges::any_of(
      texts_, [](const Text& text) { return text.advantage != 0 && text.sequence.view().trained_tokens() > 0; });
  barren_rounds_ = has_signal ? 0 : barren_rounds_ + 1;
  const int64_t rounds = round_of(run_.plan.length.steps);
  if (barren_rounds_ != std::min(kBarrenRounds, rounds) && barren_rounds_ != rounds) return;
  const Json figures = figures_of(groups_, objective_);
  const char* const fix = figures.value("cut_off", 0.0) > 0.5
                              ? "most completions were cut off, so raise objective.max_tokens"
                              : "check that the reward suits the task, or raise objective.generations";
  log::warn(
      "nothing was learnt in {}, as no completion earned more than its prompt's others ({}); read {}/ in the "
      "output; {}",
      barren_rounds_ == rounds ? "this run" : fmt::format("the last {} rounds", barren_rounds_),
      figures.contains("reward") ? fmt::format("the mean reward is {:.3g}", figures.value("reward", 0.0))
                                 : "the rewards declined them all",
      run::RunFolder::kCompletions, fix);
}

std::vector<double> SamplingRounds::advantages() const {
  return objective::advantages(total_rewards(groups_), objective_);
}

// Token ids are exact as floats.
void SamplingRounds::carry() const {
  const std::span<float> carried = engine_.store.carried();
  std::ranges::fill(carried, 0.0F);
  const Json figures = figures_of(groups_, objective_);
  for (size_t i = 0; i < kCarriedFigures.size(); ++i) {
    carried[2 * i] = figures.contains(kCarriedFigures[i]) ? 1 : 0;
    carried[2 * i + 1] = figures.value(kCarriedFigures[i], 0.0F);
  }
  for (int64_t i = 0; const Text& text : texts_) {
    const std::span<float> own = carried.subspan(kFiguresFloats + i++ * floats_of_a_completion(objective_));
    own[kAdvantage] = text.advantage;
    own[kLength] = static_cast<float>(text.log_probs.size());
    own[kTrainedLength] = static_cast<float>(text.sequence.view().trained_tokens());
    std::ranges::copy(std::span(text.sequence.ids).last(text.log_probs.size()), own.begin() + kCarriedFields);
    std::ranges::copy(text.log_probs, own.begin() + kCarriedFields + objective_.max_tokens);
  }
}

void SamplingRounds::read_carried(int64_t round) {
  const std::span<const float> carried = engine_.store.carried();
  texts_.clear();
  for (const int64_t index : run_.order.samples(round)) {
    for (int64_t number = 0; number < objective_.completions(); ++number) {
      const std::span own = carried.subspan(kFiguresFloats + texts_.size() * floats_of_a_completion(objective_));
      const auto length = static_cast<size_t>(own[kLength]);
      const std::span ids = own.subspan(kCarriedFields, length);
      const std::span log_probs = own.subspan(kCarriedFields + objective_.max_tokens, length);
      texts_.push_back(
          {unit::OwnedSequence::of(run_.data.train[index].input_ids, generate::Tokens(ids.begin(), ids.end())),
           {log_probs.begin(), log_probs.end()},
           own[kAdvantage]});
      if (own[kTrainedLength] == 0) leave_untrained(texts_.back().sequence);
    }
  }
}

std::vector<unit::Sample> SamplingRounds::samples_of(int64_t step) {
  if (begins_round(step)) {
    expect(step_ == step, "a round that was accepted");
  } else {
    read_carried(round_of(step));
  }
  const RandomStream noise = RandomStream(run_.plan.seed).at("noise").at(step);
  std::vector<unit::Sample> samples;
  for (const Text& text : texts_) {
    unit::Sequence sequence = text.sequence.view();
    sequence.noise_key = noise.bits(samples.size());
    sequence.advantage = text.advantage;
    if (!begins_round(step) && sequence.trained_tokens() > 0) sequence.sampled_log_probs = text.log_probs;
    samples.push_back({sequence});
  }
  return samples;
}

Json SamplingRounds::figures(int64_t step) const {
  if (begins_round(step)) {
    Json figures = figures_of(groups_, objective_);
    figures["sampling_seconds"] = spent_.count();
    return figures;
  }
  const std::span<const float> carried = engine_.store.carried();
  Json figures = Json::object();
  for (size_t i = 0; i < kCarriedFigures.size(); ++i) {
    if (carried[2 * i] != 0) figures[kCarriedFigures[i]] = carried[2 * i + 1];
  }
  return figures;
}

std::string SamplingRounds::completions_to_show(int64_t step) const {
  const int64_t round = round_of(step);
  const int64_t rounds = round_of(run_.plan.length.steps);
  if (!begins_round(step) || ((round - 1) % ceil_div(rounds, kRoundsShown) != 0 && round != rounds)) return "";
  const std::vector<int64_t> indices = run_.order.samples(round);
  const std::vector<double> all_advantages = advantages();
  std::string lines;
  for (const auto& [place, group] : groups_ | std::views::take(kGroupsShown)) {
    lines += completion_lines(place, group, run_.data.train.prompt(indices[place]),
                              std::span(all_advantages).subspan(place * objective_.completions()), objective_);
  }
  return lines;
}

}  // namespace shardtune::training
