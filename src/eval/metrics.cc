#include "eval/metrics.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>

#include "base/caller.h"
#include "base/error.h"
#include "reward/settings.h"

namespace shardtune::eval {
namespace {

using data::Task;

constexpr std::array<std::string_view, 4> kOfAnswers = {"exact_match", "bleu", "sentence_bleu", "judge"};
constexpr std::array<std::string_view, 4> kErrors = {"loss", "perplexity", "mse", "mae"};
// What else a line of eval.jsonl, or of the predictions, may have.
constexpr std::array<std::string_view, 14> kOtherFields = {
    "step",     "result", "trained_tokens", "judge_failures", "answers",       "sample",          "prompt",
    "expected", "answer", "probabilities",  "judge_reply",    "chosen_reward", "rejected_reward", "notes"};

const Caller::Metric* metric_of_caller(std::string_view name) {
  const std::vector<Caller::Metric>& metrics = Caller::get().metrics();
  const auto found = std::ranges::find(metrics, name, &Caller::Metric::name);
  return found == metrics.end() ? nullptr : &*found;
}

std::vector<std::string> metrics_of(Task task, const objective::ObjectiveOptions& objective) {
  if (task == Task::kClass) return {"loss", "accuracy"};
  if (task == Task::kClasses) return {"loss", "accuracy", "f1"};
  if (task == Task::kNumber) return {"loss", "mse", "mae"};
  std::vector<std::string> names = {objective.name == objective::Loss::kGrpo ? "reward" : "loss"};
  for (const std::string& name : reward::names_of(objective.rewards)) names.push_back(reward::metric_of(name));
  if (task != Task::kPrompts) names.emplace_back("perplexity");
  if (task == Task::kPreference || task == Task::kUnpaired)
    names.insert(names.end(), {"reward_accuracy", "reward_margin"});
  names.insert(names.end(), kOfAnswers.begin(), kOfAnswers.end());
  return names;
}

}  // namespace

void check_metrics(const recipe::EvalOptions& options, Task task, const objective::ObjectiveOptions& objective) {
  std::vector<std::string> known = metrics_of(task, objective);
  for (const Caller::Metric& metric : Caller::get().metrics()) {
    if (std::ranges::count(known, metric.name) + std::ranges::count(kOtherFields, metric.name) > 0)
      throw InputError("metrics: the name '{}' is taken; give the function another", metric.name);
    known.emplace_back(metric.name);
  }
  const auto check = [&](const char* key, const std::string& name) {
    if (std::ranges::count(known, name) > 0) return;
    throw InputError("{}: this objective has no metric '{}'; use one of {}", key, name, fmt::join(known, ", "));
  };
  for (const std::string& name : options.metrics) check("eval.metrics", name);
  if (!options.best.empty()) check("eval.best", options.best);
}

bool wants(const recipe::EvalOptions& options, std::string_view metric) {
  return options.best == metric || std::ranges::count(options.metrics, metric) > 0;
}

bool is_of_answers(std::string_view metric) {
  return std::ranges::count(kOfAnswers, metric) > 0 || is_of_caller(metric);
}

bool wants_answers(const recipe::EvalOptions& options) {
  return !Caller::get().metrics().empty() ||
         std::ranges::any_of(kOfAnswers, [&](std::string_view metric) { return wants(options, metric); });
}

bool is_of_caller(std::string_view metric) { return metric_of_caller(metric) != nullptr; }

bool is_greater_better(std::string_view metric) {
  const Caller::Metric* const own = metric_of_caller(metric);
  return own != nullptr ? own->greater_is_better : std::ranges::count(kErrors, metric) == 0;
}

bool is_better(std::string_view metric, double value, double than) {
  return is_greater_better(metric) ? value > than : value < than;
}

}  // namespace shardtune::eval
