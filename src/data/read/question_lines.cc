#include <absl/strings/str_split.h>

#include <algorithm>

#include "data/column_roles.h"
#include "data/read/cells.h"
#include "data/read/header_row.h"
#include "data/read/table.h"

namespace shardtune::data {
namespace {

// Excel calls its tab-separated files .txt.
bool opens_with_header(const DataFile& file, const DataOptions& options) {
  const std::optional<Row> first = open_lines(file, options)->next();
  if (!first) return false;
  const std::vector<std::string> wanted = wanted_columns(options);
  const std::vector<std::string> cells = absl::StrSplit(text_cell(first->cells, "text"), '\t');
  return std::ranges::any_of(cells, [&](const std::string& cell) { return is_wanted_name(cell, wanted); });
}

}  // namespace

DataOptions with_lines(DataOptions options, const DataFile& file) {
  if (file.type != FileType::kText) {
    if (options.format == Format::kLines) options.format = Format::kText;
    return options;
  }
  const bool is_plain = options.format == Format::kAuto || options.format == Format::kText;
  if (!is_plain || !options.prompt.empty() || !options.delimiter.empty()) return options;
  if (opens_with_header(file, options)) {
    options.delimiter = R"(\t)";
  } else {
    options.format = Format::kLines;
  }
  return options;
}

}  // namespace shardtune::data
