#pragma once

#include <string>
#include <vector>

#include "plan/candidate.h"

// What a user should hear of the layout that was chosen.
namespace shardtune::planning {

// The controls that were changed from their defaults, but have no meaning in this layout.
std::vector<std::string> idle_controls(const Layout& layout, const Job& job);

// Settings without effect, and memory that the host lacks.
std::vector<std::string> layout_warnings(const recipe::Recipe& request, const Candidate& chosen, const Job& job);

// Where a layout that fits gave up speed for memory. `ulimit` is empty unless it is what set the limit.
std::vector<std::string> slowdowns(const recipe::Recipe& request, const Candidate& chosen, const Job& job,
                                   const std::string& ulimit);

}  // namespace shardtune::planning
