#include "data/schema/unused_columns.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "data/column_roles.h"
#include "data/read/cells.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

// `chosen` has the role, so no other column with one of its usual names may be filled.
void check_rivals(const Json& row, const Columns& columns, const ColumnRole& role, const std::string& chosen) {
  for (const std::string& name : columns_named(row, role.usual_names)) {
    const bool is_used = name == columns.input || name == columns.answer || name == columns.system;
    if (is_used || is_empty_cell(row.at(name))) continue;
    const std::array rivals = {column_key(chosen), column_key(name)};
    if (columns.may_be_alpaca &&
        std::ranges::is_permutation(rivals, std::array<std::string, 2>{"instruction", "input"}))
      throw LooksLikeAlpaca();
    refuse_rivals("", role, chosen, name);
  }
}

}  // namespace

void check_passed_over_columns(const Json& row, const Columns& columns) {
  // Whoever names a column has chosen to leave out the others.
  const bool has_prompt = columns.format == Format::kPromptAnswer ||
                          (columns.format == Format::kPreference && !columns.holds_ids && !columns.input.empty());
  if (has_prompt && !columns.input_was_named) check_rivals(row, columns, roles::kPrompt, columns.input);

  const bool has_answer = columns.format == Format::kPromptAnswer || columns.format == Format::kAlpaca;
  if (has_answer && !columns.answer_was_named) check_rivals(row, columns, roles::kAnswer, columns.answer);
}

}  // namespace shardtune::data
