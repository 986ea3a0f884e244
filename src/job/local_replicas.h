#pragma once

#include "job/launch.h"
#include "recipe/recipe.h"

namespace shardtune::job {

// Trains with a lighthouse and `flags.local_replicas` replicas on this host, each in a folder of its own inside
// `output`. Shows what they all say, and starts any that is killed again. Returns the result of the first to finish.
fs::path train_with_local_replicas(const recipe::Recipe& recipe, const LaunchFlags& flags);

}  // namespace shardtune::job
