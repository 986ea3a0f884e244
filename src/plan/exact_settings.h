#pragma once

#include <string>
#include <vector>

#include "plan/planner.h"

// What train.exact asks of the other settings.
namespace shardtune::planning {

// Throws InputError for a setting with which the weights would depend on the layout.
void check_can_be_exact(const recipe::Recipe& request, const Training& training);

// The request with train.micro_batch_tokens resolved by the data, and not by the machine.
recipe::Recipe with_exact_batching(recipe::Recipe request, const Workload& workload);

// Adds a warning if the steps have too few micro-batches for the ranks.
void note_idle_ranks(const Plan& plan, const Job& job, std::vector<std::string>& warnings);

}  // namespace shardtune::planning
