#include "data/prompt_survey.h"

#include <functional>
#include <set>

#include "data/read/numbers.h"
#include "data/schema/conventions.h"
#include "data/schema/task_columns.h"

namespace shardtune::data {
namespace {

// Goes on while `look` returns true.
void survey_rows(const DataFile& file, DataOptions options, const std::function<bool(const Row&)>& look) {
  options.parent.clear();
  try {
    for (const std::unique_ptr<Table> table = open_table(file, options); std::optional<Row> row = table->next();) {
      if (row->passage) return;
      standardise(*row, options);
      if (!look(*row)) return;
    }
  } catch (const InputError&) {
    return;
  }
}

}  // namespace

std::vector<std::string> all_columns(std::span<const Part> parts, std::span<const std::vector<DataFile>> files) {
  std::set<std::string> names;
  for (size_t i = 0; i < parts.size(); ++i) {
    for (const DataFile& file : files[i]) {
      survey_rows(file, parts[i].options, [&](const Row& row) {
        for (const auto& cell : row.cells.items()) names.insert(cell.key());
        return file.type == FileType::kJson;  // The rows of any other file are alike.
      });
    }
  }
  return {names.begin(), names.end()};
}

Decimals decimals_of(const DataFile& file, const Row& first, const std::string& column, const DataOptions& options) {
  if (first.separator != ';' || column.empty()) return Decimals::kPoint;
  DecimalMark mark;
  survey_rows(file, options, [&](const Row& row) {
    if (const Json cell = cell_or_member(row.cells, column); cell.is_string()) mark.observe(cell.get<std::string>());
    return true;
  });
  if (mark.has_comma() == mark.has_point()) return Decimals::kUnknown;
  return mark.has_comma() ? Decimals::kComma : Decimals::kPoint;
}

}  // namespace shardtune::data
