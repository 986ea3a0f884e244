#pragma once

#include <string>

#include "plan/candidate.h"

// The settings with which a run would fit.
namespace shardtune::planning {

// Why even `smallest` does not fit, and what would. `ulimit` is empty unless it is what set the limit.
std::string memory_obstacle(const recipe::Recipe& given, const Candidate& smallest, const Job& job,
                            const std::string& ulimit);

// For a run of that job which ran out of device memory, with `available_bytes` there in all: what the plan expected,
// and the settings with which it should fit.
std::string what_would_fit(const Plan& plan, const Job& job, int64_t available_bytes);

}  // namespace shardtune::planning
