#pragma once

#include "plan/candidate.h"

namespace shardtune::planning {

// Decides fault_tolerance.shadow for a layout that has been chosen, and adds the shadow to its footprint. Throws
// InputError if the request asks for one that the run cannot have.
Shadow place_shadow(const recipe::Recipe& request, Candidate& chosen, const Job& job);

}  // namespace shardtune::planning
