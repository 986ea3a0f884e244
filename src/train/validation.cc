#include "train/validation.h"

#include <cmath>

#include "base/caller.h"
#include "base/log.h"
#include "eval/metrics.h"

namespace shardtune::training {
namespace {

eval::Evaluator evaluator_for(const data::Dataset& set, const planning::Training& training,
                              const hub::ModelSource& source, const data::ChatFormat& format, bool leads) {
  const fs::path folder = planning::folder_with("generation_config.json", source, planning::as_recipe(training));
  return {set, training.eval, training.objective, format, folder, leads};
}

// Each replica validates by itself and may miss a validation, so they would not all end at one step.
void check_for_replica(const recipe::EvalOptions& options) {
  if (options.patience) {
    throw InputError(
        "replicas under a lighthouse cannot agree to end early; set eval.patience=none, or use --max-restarts in place "
        "of replicas");
  }
  if (Caller::get().watches() || !Caller::get().metrics().empty()) {
    throw InputError(
        "replicas under a lighthouse take no callbacks or metric functions; leave those out, or use max_restarts in "
        "place of replicas");
  }
  if (!Caller::get().rewards().empty()) {
    throw InputError(
        "replicas under a lighthouse cannot share this Python's reward functions; name their file, as in "
        "\"rewards.py:my_reward\", or use max_restarts in place of replicas");
  }
}

}  // namespace

void check_validation(const planning::TrainingInputs& inputs) {
  const recipe::EvalOptions& options = inputs.training.eval;
  const char* const best_key = options.patience ? "eval.patience" : "eval.best";
  const bool keeps_best = !options.best_metric().empty();
  const bool caller_scores = !Caller::get().metrics().empty();
  if (keeps_best && inputs.training.checkpoint.every == 0)
    throw InputError("{0} keeps a checkpoint, but checkpoint.every is 0; set it to auto, or {0} to none", best_key);
  if (inputs.training.fault_tolerance.is_replica()) check_for_replica(options);
  if (inputs.data.validation) {
    evaluator_for(*inputs.data.validation, inputs.training, inputs.settings.source, inputs.data.format, /*leads=*/true);
  } else if (keeps_best || !options.metrics.empty() || caller_scores) {
    const char* const other_key = caller_scores ? "a metric" : "eval.metrics";
    throw InputError("{} needs samples to validate on; add a file or a fraction, as in data.validation=0.05",
                     keeps_best ? best_key : other_key);
  }
  const planning::Length& length = inputs.training.length;
  // The first validation after a step is the best so far, and the one after the last step ends nothing.
  if (options.patience && (length.eval_every == 0 || (length.steps - 1) / length.eval_every <= *options.patience))
    log::warn("eval.patience has no effect, as the run validates too seldom; lower it, or set train.eval_every");
}

void keep_predictions(const fs::path& output, int64_t step, const eval::Report& report) {
  if (!report.judge_failure.empty()) log::warn("going on without the judge's score: {}", report.judge_failure);
  if (report.predictions.empty()) return;
  const fs::path file = run::RunFolder::predictions_of(output, step);
  create_folder(file.parent_path());
  report.save_predictions(file);
}

Validation::Validation(const PreparedRun& run, const data::Dataset& set, comm::Group& group, const OutputWatch& output,
                       reward::Rewards* rewards)
    : run_(run),
      group_(group),
      output_(output),
      rewards_(rewards),
      evaluator_(evaluator_for(set, run.plan, run.settings.source, run.data.format, group.rank() == 0)) {}

eval::Report Validation::score(planning::Engine& engine, std::span<const unit::Sample> samples,
                               const std::function<void()>& between_passes) const {
  return evaluator_.run({run_.files.architecture.config, engine.decoder, engine.stepper, *engine.kernels, group_},
                        samples, between_passes, rewards_);
}

void Validation::keep(int64_t step, const eval::Report& report, const std::function<void()>& save) const {
  if (group_.rank() == 0) keep_predictions(output_.path(), step, report);
  // The weights before step 1 have no checkpoint.
  if (metric_.empty() || step == 0) return;
  const std::optional<checkpoint::Best> better = group_.rank() == 0 ? as_new_best(step, report) : std::nullopt;
  if (group_.gather(char{better.has_value()}).front() == 0) return;
  save();
  if (!better) return;
  const checkpoint::Directory checkpoints = output_.checkpoints();
  if (const std::optional<checkpoint::Best> old = checkpoint::Best::read(checkpoints.path()); old && !best())
    checkpoint::Directory::put_aside(checkpoints.best_folder(), old->step, "superseded");
  better->keep(checkpoints.folder_of(step), checkpoints.path());
}

int64_t Validation::best_step() const {
  const std::optional<checkpoint::Best> kept = group_.rank() == 0 ? best() : std::nullopt;
  return group_.gather(kept ? kept->step : 0).front();
}

bool Validation::is_out_of_patience(const run::RunLog& log) const {
  const std::optional<int64_t>& patience = run_.plan.eval.patience;
  if (!patience) return false;
  const int64_t best = best_step();
  return best != 0 && group_.gather(log.validations_since(best, metric_)).front() >= *patience;
}

// One that was chosen in another way cannot be compared with.
std::optional<checkpoint::Best> Validation::best() const {
  const std::optional<checkpoint::Best> kept = checkpoint::Best::read(output_.checkpoints().path());
  return kept && kept->metric == metric_ && kept->method == evaluator_.method_of(metric_) ? kept : std::nullopt;
}

std::optional<checkpoint::Best> Validation::as_new_best(int64_t step, const eval::Report& report) const {
  const double value = report.scores.value(metric_, double{NAN});
  const std::optional<checkpoint::Best> kept = best();
  if (!std::isfinite(value) || (kept && !eval::is_better(metric_, value, kept->value))) return std::nullopt;
  return checkpoint::Best{step, metric_, evaluator_.method_of(metric_), value};
}

}  // namespace shardtune::training
