#pragma once

#include "base/file.h"
#include "job/launch.h"
#include "recipe/recipe.h"

namespace shardtune::job {

// Trains, continues a run, or finds that the output folder holds this very run, finished.
// Returns the folder of the resulting model or adapter.
fs::path train(const recipe::Recipe& given, const Launch& launch);

}  // namespace shardtune::job
