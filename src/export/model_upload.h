#pragma once

#include <optional>
#include <string>

#include "export/shards.h"
#include "hub/upload.h"

// Both make one commit, in which new weights replace whichever files held the old ones. They return the repository's
// address, and throw as hub::Upload does.
namespace shardtune::exporting {

// Sends a file, or all of a folder's files but the hidden ones, as they are. A `card` goes with them as README.md,
// unless the repository has one that somebody has written or edited.
std::string push_files(const fs::path& path, const hub::UploadOptions& options,
                       const std::optional<std::string>& card = std::nullopt);

// Makes and sends one shard after the other, in a file in `staging` that vanishes even if the process is killed.
std::string push_model(const ModelPlan& plan, const fs::path& staging, const ShardOptions& shards,
                       const hub::UploadOptions& options);

}  // namespace shardtune::exporting
