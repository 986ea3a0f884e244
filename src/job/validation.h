#pragma once

#include <functional>
#include <optional>

#include "checkpoint/best.h"
#include "eval/evaluator.h"
#include "job/engine.h"
#include "job/prepared_run.h"

namespace shardtune::job {

// Throws InputError if the run's validation cannot work as the recipe asks. For the leader, before anything is loaded.
void check_validation(const TrainingInputs& inputs);

// Scores a run's validation set, and keeps its predictions and its best checkpoint. Every rank makes the same calls.
class Validation {
 public:
  Validation(const PreparedRun& run, const data::Dataset& set, Engine& engine, comm::Group& group);

  // Returns the metrics after `step`, which only rank 0 has in full. If they are the best so far, calls `save`, after
  // which the step's checkpoint must be on the shelf.
  eval::Report run(int64_t step, std::span<const unit::Sample> samples, const std::function<void()>& between_passes,
                   const std::function<void()>& save) const;

  // The checkpoint that is kept as the best. Only on rank 0.
  std::optional<checkpoint::Best> best() const;

 private:
  std::optional<checkpoint::Best> as_new_best(int64_t step, const eval::Report& report) const;

  const PreparedRun& run_;
  eval::Subject subject_;
  eval::Evaluator evaluator_;
};

}  // namespace shardtune::job
