#include "infer/scoring.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/log.h"
#include "base/quantity.h"
#include "data/load.h"
#include "data/sources/sources.h"
#include "eval/evaluator.h"
#include "eval/metrics.h"
#include "eval/prompt_answers.h"
#include "infer/inference.h"
#include "infer/teacher.h"
#include "launch/launcher.h"
#include "plan/engine.h"
#include "plan/objective_settings.h"
#include "plan/sharing.h"
#include "reward/settings.h"
#include "run/past_run.h"

namespace shardtune::infer {
namespace {

// Another file need not have the columns that the run found in its own.
data::Dataset load_by_usual_columns(data::DataOptions bare, const planning::Task& task, const data::ChatFormat& format,
                                    int threads) {
  const data::DataOptions& options = task.data;
  bare.classes = options.classes;
  bare.padding_id = options.padding_id;
  bare.context = options.context;
  // Only these two follow what a file holds, as in training.
  const bool follows_file = task.objective.name == objective::Loss::kCrossEntropy || task.objective.is_preference();
  if (!follows_file) {
    bare.task = options.task;
    bare.may_lack_answers = options.may_lack_answers;
  }
  const bool continues_texts = options.format == data::Format::kText || options.format == data::Format::kLines;
  if (options.task == data::Task::kPrompts && continues_texts) bare.format = options.format;
  data::Dataset set = data::load_validation(bare, format, threads);
  if (follows_file && set.task() != options.task) {
    const bool has_pairs = set.task() == data::Task::kPreference;
    log::warn("{} holds {}, so it is scored by {} and not by the run's objective",
              data::Source::of_validation(bare).name(), has_pairs ? "pairs" : "no pairs",
              has_pairs ? "dpo" : "cross_entropy");
  }
  return set;
}

// Another objective makes other samples of the rows, and may skip some, which changes the split.
void check_same_rows_held_out(const data::LoadedData& own, const data::LoadedData& asked) {
  const std::optional<data::Dataset>& held = own.validation;
  bool are_same = held && asked.validation && held->size() == asked.validation->size();
  for (int64_t i = 0; are_same && i < held->size(); ++i)
    are_same = held->kin(i).opening == asked.validation->kin(i).opening;
  if (are_same) return;
  throw InputError(
      "this objective would hold out other rows than the run's did; name a file, as in data.validation=test.csv");
}

data::Dataset load_scored(const ModelInUse& model, const planning::Task& task, const data::ChatFormat& format) {
  const int threads = launch::threads_per_rank(1);
  const data::DataOptions& options = task.data;
  if (options.has_validation_files()) {
    try {
      return data::load_validation(options, format, threads);
    } catch (const InputError&) {
      if (!model.without_run_columns || model.without_run_columns->validation.empty()) throw;
      return load_by_usual_columns(*model.without_run_columns, task, format, threads);
    }
  }
  if (options.validation_fraction > 0 && !options.train.empty()) {
    data::LoadedData split = data::load_data(options, format, model.recipe.seed, threads);
    bool differs = !model.run_data_digest.empty() && run::digest(split) != model.run_data_digest;
    if (differs && !options.is_labelled() && options.task != model.run_task) {
      data::DataOptions as_trained = options;
      as_trained.task = model.run_task;
      as_trained.may_lack_answers = false;
      const data::LoadedData own = data::load_data(as_trained, format, model.recipe.seed, threads);
      differs = run::digest(own) != model.run_data_digest;
      if (!differs) check_same_rows_held_out(own, split);
    }
    if (differs && run::PastRun(model.run).fingerprint().samples_may_differ) {
      log::warn(
          "these are not the very samples that the run held out, and it may have trained on some; data.validation=FILE "
          "scores others");
    } else if (differs) {
      throw InputError(
          "these are not the samples that the run held out: {} or the settings have changed; name a file, as in "
          "data.validation=test.csv",
          data::Source::of_training(options).name());
    }
    if (split.validation) return std::move(*split.validation);
  }
  throw InputError("there is nothing to score; add a file, as in data.validation=test.csv");
}

void check_has_head(const model::ScoreHead& head, data::Task task) {
  const bool regresses = head.problem == "regression" || (head.outputs == 1 && task != data::Task::kClasses);
  if (head.outputs == 0 || regresses != (task == data::Task::kNumber))
    throw InputError("the model has no head for this objective; train one, or set objective.name=auto");
}

void check_labels(const data::Dataset& set, const data::DataOptions& options, int64_t outputs) {
  if (set.task() == data::Task::kClass) {
    if (set.classes() == options.classes) return;
    throw InputError("{} has labels that are not among the model's classes, {}; correct them",
                     data::Source::of_validation(options).name(), options.classes);
  }
  if (set.is_labelled() && set.targets_per_sample() != outputs)
    throw InputError("the model's head has {}; name as many columns with data.label", counted(outputs, "output"));
}

// The model to compare with, unless that is the scored one with its adapters off.
std::optional<ModelInUse> find_reference(const ModelInUse& model, const std::string& named,
                                         const model::Architecture& scored) {
  if (!named.empty()) return find_model(named, {}, Use::kScore);
  if (planning::refers_to_base(model.recipe.objective, scored)) return std::nullopt;
  if (model.run.empty()) {
    throw InputError(
        "this objective compares {} with a reference; name the model that it started from with --reference, or use "
        "objective.name=simpo, which needs none",
        model.recipe.model);
  }
  return find_start(model, scored.adapter.has_value(), "; say where it is with --reference");
}

// The reference is gone again before the scored model is read.
void score_with(const ModelInUse& reference, const data::Dataset& set, planning::EngineOptions options,
                std::span<unit::Sample> samples) {
  const planning::ModelSettings settings(reference.recipe);
  if (settings.config.head.outputs > 0) throw InputError("the reference is a classifier; name a language model");
  settings.check_fits(set);
  const InferenceModel model(settings, reference);
  if (!planning::may_share_prefixes({}, model.architecture(), nullptr, set.longest_sequence(),
                                    /*balances_experts=*/false))
    options.sharing = {};
  model.run(options, [&](planning::Engine& engine, comm::Group& /*group*/) { add_references(engine, samples, [] {}); });
}

}  // namespace

ModelInUse find_start(const ModelInUse& model, bool has_adapter, std::string_view advice) {
  const run::PastRun run(model.run);
  ModelInUse start{.recipe = run.recipe()};
  if (!run.has_its_first_adapter())
    throw InputError("the run's reference, {}, has changed or gone{}", run.recipe().lora.init, advice);
  if (!run.base_is_on_hub()) {
    const std::string& base = has_adapter || model.trained ? model.recipe.model : run.recipe().model;
    if (!fs::is_directory(base)) throw InputError("the run's reference is no longer at {}{}", base, advice);
    run.check_base(base);
    start.recipe = run.recipe_on(base);
  }
  // Rounding that only one of the two had would pass for a reward.
  start.recipe.lora.quantize = model.recipe.lora.quantize;
  return start;
}

ScoredSet load_scored_set(const ModelInUse& model, const planning::ModelSettings& settings,
                          const data::ChatFormat& format) {
  const planning::Task asked = planning::task_for(model.recipe, settings);
  if (asked.objective.has_head()) check_has_head(settings.config.head, asked.data.task);
  data::Dataset set = load_scored(model, asked, format);
  check_labels(set, asked.data, settings.config.head.outputs);
  return {planning::resolve_objective(asked, set), std::move(set)};
}

void add_references(planning::Engine& engine, std::span<unit::Sample> samples,
                    const std::function<void()>& between_passes) {
  eval::with_progress("reference", between_passes, [&](const auto& listener) {
    const std::vector<double> scores = engine.stepper.score(samples, listener);
    for (size_t i = 0; unit::Sample& sample : samples) {
      for (unit::Sequence& sequence : sample) sequence.reference = static_cast<float>(scores[i++]);
    }
  });
}

eval::Report evaluate(const ModelInUse& model, const ScoringOptions& options) {
  const recipe::Recipe& recipe = model.recipe;
  const planning::ModelSettings settings(recipe);
  const data::ChatFormat format = planning::load_format(settings.source, recipe);
  const auto [task, set] = load_scored_set(model, settings, format);
  recipe::EvalOptions wanted = recipe.eval;
  if (options.wants_predictions && set.task() == data::Task::kNextToken) wanted.metrics.emplace_back("exact_match");
  planning::check_eval_settings(wanted, set.task(), task.objective);
  const bool has_rewards = task.objective.name == objective::Loss::kGrpo;
  if (has_rewards) reward::check(task.objective, wanted, set);
  const eval::Evaluator evaluator(set, wanted, task.objective, format,
                                  planning::folder_with("generation_config.json", settings.source, recipe));
  settings.check_fits(set);
  const int64_t written = task.objective.samples() ? eval::completion_limit(wanted, task.objective) : 0;
  planning::EngineOptions engine_options = inference_options(recipe, set.longest_sample() + written);
  if (task.objective.name == objective::Loss::kDistill)
    engine_options.second = open_teacher(planning::with_task(recipe, task), settings, format, set);
  const InferenceModel scored(settings, model);
  if (planning::may_share_prefixes(recipe.train.share_prefixes, scored.architecture(), engine_options.second.get(),
                                   set.longest_sequence() + written, /*balances_experts=*/false))
    planning::share_prefixes(engine_options);

  std::vector<unit::Sample> samples = planning::all_samples(set);
  if (!task.objective.needs_reference() || has_rewards) {
    if (!options.reference.empty()) log::warn("--reference has no effect on this objective");
  } else if (const auto reference = find_reference(model, options.reference, scored.architecture())) {
    score_with(*reference, set, engine_options, samples);
  }
  const auto rewards = has_rewards ? std::make_unique<reward::Rewards>(task.objective, wanted) : nullptr;
  eval::Report report;
  const auto score = [&](planning::Engine& engine, comm::Group& group) {
    report = evaluator.run(
        {scored.architecture().config, engine.decoder, engine.stepper, *engine.kernels, group}, samples, [] {},
        rewards.get());
  };
  scored.run(engine_options, score, objective::make_objective(task.objective, task.tuning.head_outputs));
  return report;
}

}  // namespace shardtune::infer
