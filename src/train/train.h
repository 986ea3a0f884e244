#pragma once

#include <string>

#include "base/file.h"
#include "launch/launch.h"
#include "plan/planner.h"
#include "recipe/recipe.h"
#include "report/reporter.h"

// Carries out a run. `train` has it prepared (prepared_run.h) and starts its ranks, each of which takes the steps
// (training_loop.h) and helps to save the result (result.h).
namespace shardtune::training {

// Trains, continues a run, or finds that the output folder holds this very run, finished. Starts again whenever a rank
// dies or is silent, as often and on as few ranks as the launch allows. Returns the folder of the resulting model or
// adapter.
fs::path train(const recipe::Recipe& given, const launch::Launch& launch);

// The same for one of the replicas of --local-replicas, which share a `reporter`.
fs::path train_for(const report::Reporter& reporter, const recipe::Recipe& given, const launch::Launch& launch);

// What `train` would plan on hosts like this one.
planning::Forecast forecast(const recipe::Recipe& given, int ranks_per_host, int hosts, bool restarts = false);

// The model or adapter that the request ends with.
fs::path result_folder(const recipe::Recipe& request);

}  // namespace shardtune::training
