#pragma once

#include "recipe/recipe.h"

namespace shardtune::job {

// Throws InputError if the recipe asks for a GPU that is not there.
void require_device(const recipe::Recipe& recipe);

}  // namespace shardtune::job
