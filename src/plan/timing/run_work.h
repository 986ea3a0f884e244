#pragma once

#include <optional>

#include "plan/planner.h"
#include "plan/timing/work.h"

namespace shardtune::timing {

// What the busiest rank of a run does.
struct RunWork {
  // `job` has the forecast's training. `inputs` is null if the data could not be read.
  static RunWork of(const recipe::Recipe& request, const planning::Forecast& forecast, const planning::Job& job,
                    const planning::TrainingInputs* inputs);

  std::optional<int64_t> steps;       // Unknown without data, unless train.steps gives them.
  std::optional<double> mean_tokens;  // Of a sequence of the data.
  double step_tokens = 0;             // Over all ranks, and as if none were shared.
  bool is_upper_bound = false;        // Texts were taken to be as long as they may be, or the run may end early.

  // In each step:
  Work passes;
  Work streaming;  // what the passes move to and from the offload's folder, on a thread beside theirs,
  Work update;     // with what it moves there,
  Work sampling;   // and the step's share of a round.

  Work checkpoint;  // Of one.

  // In the whole run:
  Work start;       // up to step 1, with the references that are computed once,
  Work validation;  // all of them,
  Work result;
};

}  // namespace shardtune::timing
