#pragma once

#include <string>
#include <vector>

#include "base/file.h"

namespace shardtune::hub {

struct SnapshotOptions {
  std::string repo;
  std::string revision = "main";
  fs::path folder;  // Receives plain files. If empty, they go into the cache.
  // Shell patterns for whole paths, in which * also matches a slash. No `include` means every file.
  std::vector<std::string> include;
  std::vector<std::string> ignore;
};

// Downloads a repository's files, and returns the folder that holds them. Throws as ModelSource does.
fs::path download_snapshot(const SnapshotOptions& options);

}  // namespace shardtune::hub
