#pragma once

#include <string>

#include "plan/planner.h"
#include "plan/timing/estimate.h"

// What the `plan` verb does.
namespace shardtune::planning {

// Predicts a run on hosts like this one, from the model's config.json and, if it is there, the data. `checkpoints` is
// where the run would keep them.
Forecast predict(const recipe::Recipe& request, int ranks_per_host, int hosts, const fs::path& checkpoints,
                 bool restarts = false);

// One line on the ranks, sharding, offload, matmuls and micro-batches.
std::string describe_layout(const Plan& plan, const Machine& machine);

// Both leave the steps and the time out unless they are given.
std::string forecast_as_text(const Forecast& forecast, const std::optional<timing::Estimate>& time = {});
std::string forecast_as_json(const Forecast& forecast, const std::optional<timing::Estimate>& time = {});

}  // namespace shardtune::planning
