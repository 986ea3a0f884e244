#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "recipe/recipe.h"

namespace shardtune::recipe::foreign {

// Runs that are older than optimizer.warmup_ratio have another tool's ratio as steps or epochs. If the run with these
// `settings` and `steps` has the request's ratio in that form, returns the request in the same form, which continues
// it.
Recipe with_stored_warmup(Recipe request, const std::map<std::string, std::string>& settings, int64_t steps);

}  // namespace shardtune::recipe::foreign
