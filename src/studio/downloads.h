#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/json_fwd.h"
#include "studio/http.h"

namespace shardtune::studio {

constexpr const char* kCsvType = "text/csv; charset=utf-8";

// Streams the folder's own files, uncompressed, in a folder called `name`. A `card` goes with them as README.md.
Response zip_of(const fs::path& folder, const std::string& name, const std::optional<std::string>& card);

// A row for each object, and a column for each key. A spreadsheet takes no cell for a formula.
std::string csv_of(const std::vector<Json>& rows);

// Gives all its rows at each call, or until it is answered with false.
using RowSource = std::function<void(const std::function<bool(const Json&)>&)>;

// The same, for more rows than memory should hold.
void write_csv(const RowSource& rows, const Sink& sink);

}  // namespace shardtune::studio
