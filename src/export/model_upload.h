#pragma once

#include <string>

#include "export/shards.h"
#include "hub/upload.h"

// Both make one commit, in which new weights replace whichever files held the old ones. They return the repository's
// address, and throw as hub::Upload does.
namespace shardtune::exporting {

// Sends a file, or all of a folder's files but the hidden ones, as they are.
std::string push_files(const fs::path& path, const hub::UploadOptions& options);

// Makes and sends one shard after the other, in a file in `staging` that vanishes even if the process is killed.
std::string push_model(const ModelPlan& plan, const fs::path& staging, const ShardOptions& shards,
                       const hub::UploadOptions& options);

}  // namespace shardtune::exporting
