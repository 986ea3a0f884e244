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

// Every rank calls it before it takes its own memory, for which a keeper may have to make room. Nothing, on all of
// them, if they have no business with the keepers.
std::optional<shadow::ShadowOptions> arrange_shadows(const PreparedRun& run, const launch::Launch& launch,
                                                     comm::Group& group);

}  // namespace shardtune::training
