#pragma once

#include <optional>

#include "launch/launch.h"
#include "recipe/recipe.h"
#include "shadow/keeper_process.h"
#include "shadow/shadow.h"
#include "train/prepared_run.h"

namespace shardtune::training {

// Starts the keeper of this host, if the run may keep shadows and none is running. Whether it does keep any is decided
// only by its plan. `own` serves where this process is the launcher.
shadow::KeeperAddress start_keeper(const recipe::Recipe& recipe, const launch::Launch& launch,
                                   shadow::KeeperProcess& own);

// Nothing if the ranks have no business with the keepers. The same on all.
std::optional<shadow::ShadowOptions> shadow_options(const PreparedRun& run, const launch::Launch& launch);

}  // namespace shardtune::training
