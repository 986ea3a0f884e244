#pragma once

#include <vector>

#include "base/file.h"

// `output` may be any folder, and people put their own files beside a run's. The studio deletes none of those.
namespace shardtune::studio {

// What neither `train` nor the studio writes, in a run's folder and in the folder of a model or an adapter.
std::vector<fs::path> foreign_files_in_run(const fs::path& run);
std::vector<fs::path> foreign_files_in_export(const fs::path& folder);

}  // namespace shardtune::studio
