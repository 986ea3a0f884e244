#include "data/column_roles.h"

#include <algorithm>
#include <set>

#include "base/error.h"
#include "base/json.h"
#include "base/spelling.h"
#include "data/text_tools.h"

namespace shardtune::data {

std::vector<std::string> wanted_columns(const DataOptions& options) {
  std::vector<std::string> names = options.prompt;
  names.insert(names.end(), {options.answer, options.rejected, options.label, "query", "segments"});
  names.insert(names.end(), options.more_labels.begin(), options.more_labels.end());
  for (const std::string& item : options.rename) names.push_back(old_and_new(item, "data.rename").first);
  for (const ColumnRole* role :
       {&roles::kPrompt, &roles::kAnswer, &roles::kLabelledText, &roles::kMessages, &roles::kConversations,
        &roles::kInputIds, &roles::kChosen, &roles::kRejected, &roles::kLabel})
    names.insert(names.end(), role->usual_names.begin(), role->usual_names.end());
  if (options.task == Task::kPrompts) names.insert(names.end(), {"problem", "solution", "ground_truth"});
  std::set<std::string> keys;
  for (const std::string& name : names) keys.insert(column_key(name));
  keys.erase("");
  return {keys.begin(), keys.end()};
}

std::vector<std::string> columns_named(const Json& row, const std::vector<std::string>& lower_case_names) {
  std::vector<std::string> found;
  for (const auto& cell : row.items()) {
    if (std::ranges::count(lower_case_names, column_key(cell.key())) > 0) found.push_back(cell.key());
  }
  return found;
}

std::string override_for(const ColumnRole& role, const std::string& column) {
  return fmt::format("{}={}", role.key, shell_quote(column));
}

void refuse_rivals(std::string_view place, const ColumnRole& role, const std::string& one, const std::string& other) {
  throw InputError(
      "{}both {} and {} could be the {}; to use one and ignore the other add {} or {}, and to use both "
      "{}",
      place, excerpt(one), excerpt(other), role.what, override_for(role, one), override_for(role, other),
      &role == &roles::kPrompt ? "add " + override_for(role, "[" + one + "," + other + "]")
                               : "join them in one column");
}

}  // namespace shardtune::data
