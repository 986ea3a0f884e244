#pragma once

#include "export/shards.h"

namespace shardtune::exporting {

// Marks a folder that is being written, and tells of which inputs.
inline constexpr const char* kUnfinishedFile = "shardtune-unfinished.json";

// Throws InputError unless `folder` is absent, empty or marked as unfinished. Worth calling before a long download.
void check_is_free(const fs::path& folder);

// Writes the model, or continues from the last whole shard that an interrupted call with the same inputs left.
// The index and config.json come last, so no program takes an unfinished folder for a model.
void write_model_folder(const ModelPlan& plan, const fs::path& folder, const ShardOptions& options);

}  // namespace shardtune::exporting
