#include "plan/objective_settings.h"

#include "base/log.h"
#include "eval/metrics.h"
#include "reward/settings.h"

namespace shardtune::planning {
namespace {

using objective::Loss;
using objective::ObjectiveOptions;

// Warns if the key has another value than its default.
void warn_unless(bool has_effect, const recipe::Recipe& recipe, std::string_view key, std::string_view reason) {
  if (has_effect) return;
  const std::vector<recipe::KeyValue> given = recipe::key_values(recipe);
  const std::vector<recipe::KeyValue> usual = recipe::key_values({});
  for (size_t i = 0; i < given.size(); ++i) {
    if (given[i].key == key && given[i].value != usual[i].value) log::warn("{} has no effect {}", key, reason);
  }
}

void warn_of_idle_keys(const objective::ObjectiveOptions& objective) {
  const recipe::Recipe section{.objective = objective};
  const auto check = [&](bool has_effect, const char* key) {
    warn_unless(has_effect, section, key, "on this objective");
  };
  const Loss name = objective.name;
  const bool is_grpo = name == Loss::kGrpo;
  const bool distills = name == Loss::kDistill;
  const bool smooths =
      name == Loss::kDpo || name == Loss::kCpo || name == Loss::kSimPo || name == Loss::kClassification;
  const bool has_beta = objective.is_preference() || name == Loss::kKto || is_grpo || distills;
  check(name == Loss::kCrossEntropy || distills, "objective.average");
  check(has_beta || objective.beta == ObjectiveOptions{.name = name}.resolved_beta(), "objective.beta");
  check(objective.is_preference(), "objective.nll_weight");
  check(objective.needs_reference(), "objective.reference");
  check(name == Loss::kSimPo, "objective.gamma");
  check(name == Loss::kRegression, "objective.error");
  check(name == Loss::kRegression, "objective.label_scale");
  check(smooths, "objective.label_smoothing");
  for (const char* key : {"objective.desirable_weight", "objective.undesirable_weight"}) check(name == Loss::kKto, key);
  for (const char* key :
       {"objective.teacher_revision", "objective.teacher_adapter", "objective.teacher_weight", "objective.answers"})
    check(distills, key);
  check(is_grpo || distills, "objective.temperature");
  for (const char* key : {"objective.generations", "objective.max_tokens", "objective.top_k", "objective.top_p",
                          "objective.sampling_batch"})
    warn_unless(objective.samples(), section, key,
                distills ? "without objective.answers=student" : "on this objective");
  for (const char* key :
       {"objective.updates", "objective.loss_type", "objective.scale_rewards", "objective.mask_truncated",
        "objective.reward_weights", "objective.reward_pattern", "objective.reward_length", "objective.reward_timeout"})
    check(is_grpo, key);
  for (const char* key : {"objective.ratio", "objective.epsilon", "objective.epsilon_high"}) {
    check(is_grpo, key);
    warn_unless(!is_grpo || objective.updates > 1, section, key, "with objective.updates=1, where every ratio is 1");
  }
}

void check_objective(const ObjectiveOptions& objective) {
  const bool distills = objective.name == Loss::kDistill;
  if (distills && objective.teacher.empty())
    throw InputError("objective.name is distill, which needs a model to learn from; name one with objective.teacher");
  if (!distills && !objective.teacher.empty())
    throw InputError("objective.teacher is set, but only distill has a teacher; add objective.name=distill");
  if (objective.name != Loss::kGrpo && !(objective.rewards.entries.empty() && objective.rewards.command.empty()))
    throw InputError("the recipe names a reward, but only grpo learns from rewards; add objective.name=grpo");
  if (distills && objective.resolved_beta() > 1)
    throw InputError("objective.beta is {}, but distill takes one from 0 to 1", objective.resolved_beta());
  if ((objective.is_preference() || objective.name == Loss::kKto) && objective.resolved_beta() == 0)
    throw InputError("objective.beta is 0, with which nothing would be learnt; set it above 0, or to auto");
  if (objective.name == Loss::kGrpo && objective.completions() < 2)
    throw InputError("objective.generations is 1, but grpo compares a prompt's completions; set it to 2 or more");
}

}  // namespace

Task task_for(const recipe::Recipe& request, const ModelSettings& settings) {
  check_objective(request.objective);
  Task task{request.data, request.objective, request.tuning};
  task.data.padding_id = settings.config.padding_id;
  task.data.context = settings.config.max_positions;
  const model::ScoreHead& head = settings.config.head;
  if (head.outputs == 0) return task;

  const bool is_multi_label = head.problem == "multi_label_classification";
  const bool regresses = head.problem == "regression" || (head.outputs == 1 && !is_multi_label);
  if (task.objective.name == Loss::kAuto) {
    task.objective.name = regresses ? Loss::kRegression : Loss::kClassification;
    task.data.task = regresses ? data::Task::kNumber : data::Task::kClass;
  }
  if (!task.objective.has_head()) {
    throw InputError(
        "{} has a head for labels, and none that writes text; name a language model, or set objective.name=auto",
        request.lora.init.empty() ? settings.source.name() : request.lora.init);
  }
  task.data.classes = head.labels;
  for (int64_t id = std::ssize(head.labels); id < head.outputs; ++id)
    task.data.classes.push_back(fmt::format("LABEL_{}", id));
  const bool classifies = task.objective.name == Loss::kClassification;
  const bool names_one_column = !task.data.label.empty() && task.data.more_labels.empty();
  if (is_multi_label && classifies && !names_one_column) task.data.task = data::Task::kClasses;
  const bool is_one_number = head.outputs == 1 && !is_multi_label;
  const bool is_for_other_objective = regresses == classifies;
  if (is_one_number || is_for_other_objective) task.data.classes.clear();
  return task;
}

Task with_head(Task task, const std::vector<std::string>& classes) {
  using Problem = model::TuningOptions::Problem;
  if (!task.objective.has_head()) return task;
  const bool classifies = task.objective.name == Loss::kClassification;
  task.tuning.head_labels = classes;
  task.tuning.head_outputs = std::max<int64_t>(std::ssize(classes), 1);
  task.tuning.head_problem = classifies ? Problem::kClassification : Problem::kRegression;
  task.objective.is_multi_label =
      classifies && (task.data.task == data::Task::kClasses || !task.data.more_labels.empty());
  return task;
}

Task resolve_objective(const Task& asked, const data::Dataset& samples) {
  Task task = asked;
  task.data.task = samples.task();
  objective::ObjectiveOptions& objective = task.objective;
  if (objective.name == Loss::kDistill) {
    using Answers = ObjectiveOptions::Answers;
    objective.answers = samples.task() == data::Task::kPrompts ? Answers::kStudent : Answers::kData;
    objective.teacher_weight = objective.teacher_share();
  } else if (samples.task() == data::Task::kNextToken) {
    objective.name = Loss::kCrossEntropy;
  }
  if (samples.task() == data::Task::kPreference && !objective.is_preference()) objective.name = Loss::kDpo;
  if (objective.is_preference()) objective.nll_weight = objective.chosen_weight();
  if (objective.samples()) objective.generations = objective.completions();
  if (objective.name == Loss::kGrpo) objective.rewards = reward::resolve(objective.rewards, samples);
  objective.beta = objective.resolved_beta();
  objective.max_length = task.data.length_limit();
  warn_of_idle_keys(objective);
  return with_head(std::move(task), samples.classes());
}

void check_eval_settings(const recipe::EvalOptions& options, data::Task task, const ObjectiveOptions& objective) {
  eval::check_metrics(options, task, objective);
  const bool writes_answers = eval::wants_answers(options) || task == data::Task::kPrompts;
  const bool asks_judge = eval::wants(options, "judge") || reward::has(objective.rewards, reward::Entry::Kind::kJudge);
  const recipe::Recipe section{.eval = options};
  for (const char* key : {"eval.answers", "eval.max_tokens", "eval.batch"})
    warn_unless(writes_answers, section, key, "without exact_match, bleu or judge in eval.metrics");
  for (const char* key : {"eval.judge_url", "eval.judge_model", "eval.judge_prompt", "eval.judge_timeout"})
    warn_unless(asks_judge, section, key, "without judge in eval.metrics");
}

bool refers_to_base(const objective::ObjectiveOptions& objective, const model::Architecture& model) {
  if (objective.reference == objective::ObjectiveOptions::Reference::kStart || !model.adapter) return false;
  // DoRA's magnitudes start as those of the rows before they were quantised, and so it does not start as its base.
  return model.keeps_base() && !(model.adapter->dora && model.adapter->quantised_base);
}

}  // namespace shardtune::planning
