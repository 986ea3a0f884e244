#pragma once

#include <span>
#include <string>

#include "recipe/recipe.h"

namespace shardtune::infer {

// The rewards by which `eval` scores a model, where `asked` is what the `overrides` made of the recipe that its run
// `lent`. Rewards that the user names replace the run's, with their settings. A run may be anybody's, so this throws
// InputError unless the user has named every program and function that would be run.
objective::RewardOptions rewards_to_score_with(const recipe::Recipe& lent, const recipe::Recipe& asked,
                                               std::span<const std::string> overrides);

}  // namespace shardtune::infer
