#pragma once

#include "base/file.h"
#include "job/launch.h"
#include "recipe/recipe.h"

namespace shardtune::job {

// Trains, continues a run, or finds that the output folder holds this very run, finished.
// Returns the folder of the resulting model or adapter.
fs::path train(const recipe::Recipe& given, const Launch& launch);

// Prints the recipe's training samples to standard output: all as JSON lines, or the first few for people.
void show_data(const recipe::Recipe& recipe, bool as_json);

}  // namespace shardtune::job
