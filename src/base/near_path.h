#pragma once

#include <optional>
#include <string>

#include "base/file.h"

namespace shardtune {

// A file or folder that exists, and for which `missing` can be a slip in one or more of its parts.
std::optional<fs::path> near_path(const fs::path& missing);

// "did you mean PATH?" if there is such a path, and otherwise `advice`.
std::string near_path_or(const fs::path& missing, std::string advice);

}  // namespace shardtune
