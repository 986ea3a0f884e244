#pragma once

#include <functional>
#include <span>
#include <string>

#include "recipe/recipe.h"
#include "run/past_run.h"

namespace shardtune::run {

// Writes a checkpoint into a new folder as a model or an adapter. `base` is empty unless the user named one.
using CheckpointWriter = std::function<void(const PastRun& checkpoint, const std::string& base, const fs::path& out)>;

// Rewrites a request whose `model` or lora.init is a run, a checkpoint, an adapter or a Hub address, so that `model` is
// a whole model and lora.init an adapter's folder. `overrides` are the user's own words. Throws InputError for what
// cannot be trained further as asked. It does the same with objective.teacher and objective.teacher_adapter.
//
// A run deletes its old checkpoints, so the new run gets a copy of one in its output folder, by way of `write`. Without
// that nothing is written, and the request only has the checkpoint's shapes and tokens, which is enough for a plan.
recipe::Recipe with_starting_point(recipe::Recipe request, std::span<const std::string> overrides,
                                   const CheckpointWriter& write = nullptr);

// For the teacher alone, where there is no run to copy a checkpoint into. Throws InputError if it is one.
recipe::Recipe with_lasting_teacher(recipe::Recipe request);

}  // namespace shardtune::run
