#pragma once

#include <functional>
#include <optional>

#include "checkpoint/directory.h"
#include "eval/evaluator.h"
#include "plan/engine.h"
#include "reward/rewards.h"
#include "train/output_watch.h"
#include "train/prepared_run.h"

namespace shardtune::training {

// Throws InputError if the run's validation cannot work as the recipe asks. For the leader, before anything is loaded.
void check_validation(const planning::TrainingInputs& inputs);

// For rank 0.
void keep_predictions(const fs::path& output, int64_t step, const eval::Report& report);

// Scores a run's validation set, and keeps its predictions and its best checkpoint. Every rank makes the same calls.
class Validation {
 public:
  // Only rank 0 of a run with rewards has `rewards`.
  Validation(const PreparedRun& run, const data::Dataset& set, comm::Group& group, const OutputWatch& output,
             reward::Rewards* rewards);

  // Only rank 0 gets the metrics in full.
  eval::Report score(planning::Engine& engine, std::span<const unit::Sample> samples,
                     const std::function<void()>& between_passes) const;

  // Saves the predictions after `step`. If its metrics are the best so far, calls `save`, after which the step's
  // checkpoint must be in the checkpoint directory.
  void keep(int64_t step, const eval::Report& report, const std::function<void()>& save) const;

  // The step of the checkpoint that is kept as the best, or else 0.
  int64_t best_step() const;

  // Whether eval.patience ends the run. It goes by the best checkpoint and the log, and so survives a resume.
  bool is_out_of_patience(const run::RunLog& log) const;

 private:
  std::optional<checkpoint::Best> best() const;
  std::optional<checkpoint::Best> as_new_best(int64_t step, const eval::Report& report) const;

  const PreparedRun& run_;
  comm::Group& group_;
  const OutputWatch& output_;
  reward::Rewards* rewards_;
  const std::string metric_ = run_.plan.eval.best_metric();  // Empty if no best is kept.
  eval::Evaluator evaluator_;
};

}  // namespace shardtune::training
