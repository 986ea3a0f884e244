#pragma once

#include <optional>

#include "comm/group.h"
#include "plan/engine.h"
#include "train/output_watch.h"
#include "train/prepared_run.h"

namespace shardtune::training {

// Every rank calls it before the result is saved. Throws RunError if the last step has blown up the weights.
void check_last_update(const PreparedRun& run, planning::Engine& engine);

// Writes the trained weights, from the ranks or else from `checkpoint`, into a Hugging Face or PEFT folder, which
// appears whole or not at all. Every rank calls it, and does a share of the work (see result_routes.h). Throws RunError
// on all of them if a weight is not finite, or if any cannot write.
void save_result(const PreparedRun& run, planning::Engine& engine, comm::Group& group, OutputWatch& output,
                 const std::optional<fs::path>& checkpoint);

}  // namespace shardtune::training
