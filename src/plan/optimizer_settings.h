#pragma once

#include <string>
#include <vector>

#include "model/architecture.h"
#include "optim/options.h"

namespace shardtune::planning {

// Throws InputError for keys that contradict each other.
void check_optimizer(const optim::OptimizerOptions& optimizer);

// Adds a note for each key that was changed from its default, but belongs to another optimizer.
void note_idle_optimizer_keys(const optim::OptimizerOptions& given, std::vector<std::string>& notes);

// Of the master weights and the optimizer's vectors, over all ranks.
int64_t trained_state_bytes(const optim::OptimizerOptions& optimizer, const model::Architecture& model);

// The names of the tensors that `second_lr_for` means. Throws InputError if an entry means none that is trained.
std::vector<std::string> second_rate_tensors(const optim::OptimizerOptions& optimizer,
                                             const model::Architecture& model);

}  // namespace shardtune::planning
