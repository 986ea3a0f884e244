#include "data/cells.h"

#include <limits>

#include "base/error.h"
#include "base/json.h"
#include "data/columns.h"
#include "data/json_row.h"
#include "data/labels.h"
#include "data/text_tools.h"

namespace shardtune::data {

const Json& required_cell(const Json& row, const std::string& column) {
  if (const auto cell = row.find(column); cell != row.end()) {
    if (!cell->is_binary()) return *cell;
    throw InputError("{} holds {}; store it as text, or name another column", excerpt(column),
                     std::string(cell->get_binary().begin(), cell->get_binary().end()));
  }
  throw InputError("the row has no {}, only {}; give every row the same keys, with null for a missing value",
                   excerpt(column), column_list(row));
}

std::string text_cell(const Json& row, const std::string& column) {
  const Json& cell = required_cell(row, column);
  if (cell.is_string()) return cell.get<std::string>();
  if (cell.is_number()) return cell.dump();
  if (cell.is_null()) return "";
  throw InputError("{} is a JSON {}; make it text, or name another column", excerpt(column), cell.type_name());
}

std::string as_name(std::string_view text) {
  text = trimmed(text);
  // pandas writes whole numbers so as soon as one is missing.
  if (text.ends_with(".0") && text.size() > 2 && as_number(text)) text.remove_suffix(2);
  return std::string(text);
}

Json unreadable_cell(std::string_view what) { return Json::binary(std::vector<uint8_t>(what.begin(), what.end())); }

Json as_list(const Json& cell, std::string_view column) {
  if (is_empty_cell(cell)) return Json::array();
  const bool holds_json = cell.is_string() && trimmed(cell.get_ref<const std::string&>()).starts_with('[');
  Json list = holds_json ? parse_json_row(cell.get_ref<const std::string&>()) : cell;
  if (!list.is_array()) throw InputError("{} is a JSON {}; make it a list", excerpt(column), list.type_name());
  return list;
}

std::vector<TokenId> as_ids(const Json& cell, std::string_view column, bool are_labels) {
  std::vector<TokenId> ids;
  for (const Json& id : as_list(cell, column)) {
    const bool is_id = id.is_number_unsigned() && id.get<uint64_t>() <= std::numeric_limits<TokenId>::max();
    const bool is_untrained = are_labels && id.is_number_integer() && id.get<double>() == kUntrained;
    if (!is_id && !is_untrained) {
      throw InputError("{} holds {:.40} at position {}; use whole numbers from 0 to the vocabulary's size{}",
                       excerpt(column), id.dump(), ids.size(), are_labels ? ", or -100 for an untrained token" : "");
    }
    ids.push_back(id.get<TokenId>());
  }
  return ids;
}

}  // namespace shardtune::data
