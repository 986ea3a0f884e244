#pragma once

#include <string>
#include <vector>

#include "base/file.h"

namespace shardtune::run {

// In run.json: the working directory of the command that last trained there. Older runs lack it.
constexpr const char* kStartFolderKey = "started_in";

// Where the relative paths of a run's recipe may begin.
struct StartFolders {
  // `output` is the recipe's, and `run` where that folder is now.
  static StartFolders of(const fs::path& run, const fs::path& output);

  // From the first candidate that has it. A name that none has, such as a Hub id, stays as it is.
  std::string locate(const std::string& path) const;

  std::vector<fs::path> candidates;  // Absolute, and the likeliest first. There may be none.
  bool is_certain = false;           // Of the first: it is on record, and the run has not moved since.
};

}  // namespace shardtune::run
