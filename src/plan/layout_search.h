#pragma once

#include "plan/candidate.h"

// The search among the layouts that a request's `auto`s allow.
namespace shardtune::planning {

// The fastest that fits, or else the smallest. It offloads only if nothing else fits.
Candidate search(const recipe::Recipe& given, const Job& job);

// Gives what memory is left to the highest layers, which then need no recomputation.
Candidate with_fewest_recomputed(Candidate chosen, const recipe::Recipe& request, const Job& job);

}  // namespace shardtune::planning
