#include "plan/workload.h"

#include <algorithm>
#include <set>

#include "base/quantity.h"
#include "eval/answers.h"
#include "eval/prompt_answers.h"
#include "objective/kto.h"
#include "plan/engine.h"
#include "plan/sharing.h"

namespace shardtune::planning {
namespace {

// A longer run is planned from its start, with room for the worst step that its samples could make.
constexpr int64_t kMostSamplesPartitioned = 20'000;

// From about so many texts on, a pass takes as long as its arithmetic, and no longer as reading the weights.
constexpr int64_t kSampledAtOnce = 64;
constexpr int64_t kSampledAtOnceOnGpu = 512;

// KTO also scores each prompt with another's answer.
int64_t longest_mismatch(const data::Dataset& samples, int64_t limit) {
  int64_t prompt = 0;
  int64_t answer = 0;
  for (int64_t i = 0; i < samples.size(); ++i) {
    const int64_t own = objective::Kto::prompt_length({samples[i].input_ids, samples[i].labels});
    prompt = std::max(prompt, own);
    answer = std::max(answer, samples[i].size() - own);
  }
  return std::min(prompt + answer, limit);
}

step::Forest forest_of(std::span<const unit::Sample> samples, const Training& training) {
  return {samples, *objective::make_objective(training.objective, 1), worthwhile_sharing(training.arithmetic.on_gpu()),
          /*whole=*/training.objective.router_weight > 0};
}

// Going by its start.
bool has_shared_prefixes(const data::Dataset& set, const Training& training) {
  constexpr int64_t kSamples = 256;
  std::vector<unit::Sample> samples(std::min(set.size(), kSamples));
  for (int64_t i = 0; unit::Sample& sample : samples) sample = sample_at(set, i++);
  return forest_of(samples, training).shares();
}

}  // namespace

Workload::Workload(const TrainingInputs& inputs, int ranks)
    : ranks_(ranks),
      sequences_(inputs.data.train.sequences_per_sample()),
      longest_sample_(inputs.data.train.longest_sample()),
      longest_of_pairs_(inputs.data.train.longest_sequence()) {
  const Training& training = inputs.training;
  const objective::ObjectiveOptions& objective = training.objective;
  if (objective.name == objective::Loss::kKto)
    longest_sample_ = std::max(longest_sample_, longest_mismatch(inputs.data.train, objective.max_length));
  if (const std::optional<data::Dataset>& validation = inputs.data.validation) {
    longest_sample_ = std::max(longest_sample_, validation->longest_sample());
    longest_of_pairs_ = std::max(longest_of_pairs_, validation->longest_sequence());
    shares_ = !objective.samples() && has_shared_prefixes(*validation, training);
    validation_ = objective.samples() ? eval::prompt_room(*validation, training.eval, objective, ranks)
                                      : eval::answer_room(*validation, training.eval, ranks);
  }
  if (objective.samples()) plan_sampling(training, inputs.data.train.longest_sample());
  const int64_t steps = ceil_div(training.length.steps, objective.steps_per_round());
  for (int64_t given = 0; std::ssize(steps_) < steps && given < kMostSamplesPartitioned;
       given += steps_.back().forest.samples()) {
    const std::vector<int64_t> indices = inputs.order.samples(std::ssize(steps_) + 1);
    steps_.push_back(objective.samples() ? sampled_step_of(indices, inputs) : step_of(indices, inputs));
    shares_ = shares_ || steps_.back().forest.shares();
  }
  // Nobody knows how long a completion will be. With train.exact, the room decides how validation is cut up, and so
  // must be what a replica or a longer run has.
  has_every_step_ = std::ssize(steps_) == steps && !training.fault_tolerance.is_replica() && !objective.samples() &&
                    !training.arithmetic.exact;
}

Workload::Workload(const Training& training, int ranks)
    : ranks_(ranks),
      longest_sample_(training.data.length_limit()),
      longest_of_pairs_(longest_sample_),
      validation_(eval::answer_room(training.data.length_limit(), training.eval)) {
  if (training.objective.is_preference() || training.data.format == data::Format::kPreference) sequences_ = 2;
  longest_sample_ *= sequences_;
  if (training.objective.samples()) plan_sampling(training, training.data.prompt_limit());
  const int64_t samples = training.length.batch * std::max<int64_t>(sampling_.generations, 1);
  steps_.push_back({step::Forest(std::vector(samples, longest_sample_ / sequences_), sequences_),
                    std::vector(samples, longest_sample_)});
}

void Workload::plan_sampling(const Training& training, int64_t longest_prompt) {
  const objective::ObjectiveOptions& objective = training.objective;
  const int64_t usual = training.arithmetic.on_gpu() ? kSampledAtOnceOnGpu : kSampledAtOnce;
  const int64_t of_rank = ceil_div(training.length.batch * objective.completions(), ranks_);
  sampling_ = {longest_prompt, objective.completions(), std::min(objective.max_tokens, training.data.context),
               std::min(objective.sampling_batch.value_or(usual), of_rank)};
  longest_sample_ = std::min(longest_sample_ + objective.max_tokens, training.data.context);
}

Workload::Step Workload::step_of(std::span<const int64_t> indices, const TrainingInputs& inputs) {
  const std::unique_ptr<objective::Objective> objective = objective::make_objective(inputs.training.objective, 1);
  std::vector<unit::Sample> samples;
  std::vector<int64_t> trained;
  for (const int64_t index : indices) {
    const unit::Sample& sample = samples.emplace_back(sample_at(inputs.data.train, index));
    int64_t& tokens = trained.emplace_back();
    for (size_t which = 0; which < sample.size(); ++which)
      tokens += objective->as_scored(sample, which).trained_tokens();
  }
  return {forest_of(samples, inputs.training), std::move(trained)};
}

// Every completion is as long as it may be, and unlike the others from its first token on.
Workload::Step Workload::sampled_step_of(std::span<const int64_t> indices, const TrainingInputs& inputs) const {
  const objective::ObjectiveOptions& options = inputs.training.objective;
  std::vector<unit::Sample> prompts;
  std::vector<int64_t> trained;
  for (const int64_t index : indices) {
    const std::span<const int32_t> ids = inputs.data.train[index].input_ids;
    prompts.insert(prompts.end(), options.completions(), {{.ids = ids.first(std::max<size_t>(ids.size(), 1) - 1)}});
    trained.insert(trained.end(), options.completions(),
                   std::min(options.max_tokens, longest_sample_ - std::ssize(ids)));
  }
  step::Forest forest = forest_of(prompts, inputs.training);
  forest.lengthen(options.max_tokens + 1, longest_sample_);
  return {std::move(forest), std::move(trained)};
}

generate::Room Workload::answers() const {
  if (sampling_.at_once == 0) return {};
  return generate::Room::for_groups(std::vector(sampling_.at_once, sampling_.longest_prompt), sampling_.generations,
                                    sampling_.max_tokens, sampling_.at_once);
}

Workload Workload::sampling_at_once(int64_t texts) const {
  Workload other = *this;
  other.demands_.clear();
  other.sampling_.at_once = texts;
  return other;
}

Workload Workload::cut_at(int64_t length) const {
  Workload cut = *this;
  cut.demands_.clear();
  cut.longest_sample_ = std::min(longest_sample_, length * sequences_);
  for (Step& step : cut.steps_) step.forest.cut_at(length);
  return cut;
}

Workload Workload::without_sharing() const {
  Workload apart = *this;
  apart.demands_.clear();
  apart.shares_ = false;
  for (Step& step : apart.steps_) step.forest.flatten();
  return apart;
}

const Demand& Workload::demand(const step::Batching& batching) const {
  const std::pair key{batching.micro_batch_tokens, batching.micro_batches};
  if (!demands_.contains(key)) demands_[key] = partition_all(batching);
  return demands_[key];
}

Demand Workload::partition_all(const step::Batching& batching) const {
  // Validation must have room for its longest sample too.
  Demand demand{.micro_batch_tokens = longest_sample_, .pass_tokens = longest_sample_};
  // The two are never there together.
  const generate::Room sampled = answers();
  demand.answers = {std::max(sampled.requests, validation_.requests),
                    std::max(sampled.cache_rows, validation_.cache_rows),
                    std::max(sampled.prompt_rows, validation_.prompt_rows)};
  const double share = 1.0 / static_cast<double>(steps_.size());
  std::set<int64_t> sizes;
  double turns = 0;
  double idle_turns = 0;
  for (const Step& step : steps_) {
    const std::vector<std::vector<step::Pass>> by_rank = step::partition(step.forest, ranks_, batching);
    demand.is_one_pass = demand.is_one_pass && by_rank[0].size() == 1;
    demand.passes += share * static_cast<double>(by_rank[0].size());
    for (size_t pass = 0; pass < by_rank[0].size(); ++pass) {
      int64_t busiest = 0;
      for (const std::vector<step::Pass>& passes : by_rank) {
        int64_t tokens = 0;
        int64_t trained = 0;
        for (const step::MicroBatch& micro_batch : passes[pass]) {
          const int64_t rows = step.forest.rows(micro_batch);
          int64_t targets = 0;
          for (const int64_t sample : micro_batch) targets += step.trained[sample];
          tokens += rows;
          trained += std::min(targets, rows);
          demand.micro_batch_tokens = std::max(demand.micro_batch_tokens, rows);
          if (&passes == &by_rank.front()) sizes.insert(rows);
          ++turns;
          idle_turns += micro_batch.empty() ? 1 : 0;
        }
        busiest = std::max(busiest, tokens);
        demand.trained_tokens = std::max(demand.trained_tokens, trained);
      }
      demand.pass_tokens = std::max(demand.pass_tokens, busiest);
      demand.tokens += share * static_cast<double>(busiest);
      demand.micro_batches += share * static_cast<double>(by_rank[0][pass].size());
    }
  }
  demand.sizes = std::ssize(sizes);
  demand.idle_turns = idle_turns / turns;
  if (has_every_step_) return demand;

  const int64_t batch = steps_.front().forest.samples();
  demand.micro_batch_tokens = std::clamp(batching.micro_batch_tokens, longest_sample_, batch * longest_sample_);
  demand.pass_tokens = std::min(demand.micro_batch_tokens * batching.micro_batches, batch * longest_sample_);
  demand.trained_tokens = demand.pass_tokens;
  demand.is_one_pass = batch * longest_sample_ <= batching.micro_batch_tokens;
  if (sampling_.at_once > 0) demand.sizes = demand.micro_batch_tokens;
  return demand;
}

}  // namespace shardtune::planning
