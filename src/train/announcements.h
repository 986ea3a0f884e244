#pragma once

#include "launch/launch.h"
#include "train/prepared_run.h"

// What a run tells its user before and after it trains.
namespace shardtune::training {

void announce(const PreparedRun& run, const launch::Launch& launch);
void show_how_to_try(const PreparedRun& run);

}  // namespace shardtune::training
