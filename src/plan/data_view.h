#pragma once

#include <cstdint>
#include <string>

#include "recipe/recipe.h"

// What the `data` verb does.
namespace shardtune::planning {

// Prints the recipe's training samples to standard output: all as JSON lines, or the first few for people.
void show_data(const recipe::Recipe& recipe, bool as_json);

// A line of JSON with the sets' sizes and problems, and a few samples from `first_sample` on. The audit's findings
// come only with the first samples, as they cost a pass over all.
std::string report_data(const recipe::Recipe& recipe, int64_t first_sample);

}  // namespace shardtune::planning
