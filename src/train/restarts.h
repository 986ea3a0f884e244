#pragma once

#include <functional>

#include "base/file.h"
#include "comm/group.h"
#include "launch/launch.h"
#include "recipe/recipe.h"

namespace shardtune::training {

// One start of this process's ranks, which returns the folder of the result if they get that far.
using Generation = std::function<fs::path(const recipe::Recipe&, const launch::Launch&)>;

// Starts a generation, and another whenever a rank or host is lost or a host returns, as often and on as few ranks as
// the launch allows.
fs::path train_with_restarts(recipe::Recipe recipe, launch::Launch launch, const Generation& generation);

struct Start {
  recipe::Recipe recipe;
  launch::Launch launch;
};

// For ranks that were started apart, once they have met. Under torchrun, those of a new agent learn from the others
// that this is a restart.
Start agree_on_start(comm::Group& group, const recipe::Recipe& recipe, const launch::Launch& launch);

// The request with which a run that has lost a process starts again, from its own newest state.
recipe::Recipe for_restart(recipe::Recipe request);

}  // namespace shardtune::training
