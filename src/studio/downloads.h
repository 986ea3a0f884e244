#pragma once

#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "studio/http.h"

namespace shardtune::studio {

// Streams the folder's own files, uncompressed, in a folder called `name`.
Response zip_of(const fs::path& folder, const std::string& name);

// A row for each object, and a column for each key. A spreadsheet takes no cell for a formula.
std::string csv_of(const std::vector<Json>& rows);

}  // namespace shardtune::studio
