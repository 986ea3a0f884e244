#pragma once

#include <chrono>
#include <string>

#include "base/json_fwd.h"
#include "step/stepper.h"
#include "train/prepared_run.h"

// The fields that only some runs have in their lines of metrics.jsonl and events.jsonl.
namespace shardtune::training {

void add_figures_of_objective(const objective::ObjectiveOptions& objective, const objective::Figures& figures,
                              Json& line);

// Of the step that it has computed last.
void add_figures_of_work(const step::Stepper& stepper, Json& line);

// For the event of ranks that have spent `loading` on the state before the run's first step.
Json describe_restart(const PreparedRun& run, const std::string& cause, int ranks,
                      std::chrono::duration<double> loading);

}  // namespace shardtune::training
