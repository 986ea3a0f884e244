#pragma once

#include "comm/group.h"
#include "job/training_plan.h"

namespace shardtune::job {

// One rank's whole run: load, step, validate and save into `result`. Rank 0 also writes the logs in `output`.
void run_training(const TrainingPlan& plan, const ModelFiles& files, const fs::path& output, const fs::path& result,
                  comm::Group& group);

}  // namespace shardtune::job
