#include "data/row_encoder.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "data/json_row.h"
#include "data/messages.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

const Json& required_cell(const Json& row, const std::string& column) {
  if (row.contains(column)) return row.at(column);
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

// A list may be written as JSON inside a text, which is all that a CSV cell can hold. An empty cell is an empty list.
Json as_list(const Json& cell, std::string_view column) {
  if (is_empty_cell(cell)) return Json::array();
  const bool holds_json = cell.is_string() && trimmed(cell.get_ref<const std::string&>()).starts_with('[');
  Json list = holds_json ? parse_json_row(cell.get_ref<const std::string&>()) : cell;
  if (!list.is_array()) throw InputError("{} is a JSON {}; make it a list", excerpt(column), list.type_name());
  return list;
}

// Whole numbers from 0 up, and kUntrained if `are_labels`.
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

// The list in `column`, which must be as long as the input ids, or else `fallback`.
std::vector<TokenId> list_beside_ids(const Json& row, const std::string& column, std::vector<TokenId> fallback) {
  const Json* cell = find_cell(row, column);
  if (cell == nullptr || is_empty_cell(*cell)) return fallback;
  std::vector<TokenId> list = as_ids(*cell, column, column == "labels");
  if (list.size() != fallback.size()) {
    throw InputError("the length of {} is {}, but that of input_ids is {}; give one for each token, unshifted", column,
                     list.size(), fallback.size());
  }
  return list;
}

EncodedRow encode_tokens(const Json& row, const Columns& columns) {
  LabelledTokens tokens;
  tokens.input_ids = as_ids(required_cell(row, columns.input), columns.input, false);
  tokens.labels = list_beside_ids(row, "labels", tokens.input_ids);

  // Padding at the end can stay, since no trained token attends to it.
  const std::vector<TokenId> mask = list_beside_ids(row, "attention_mask", std::vector(tokens.labels.size(), 1));
  const auto padding = std::ranges::find(mask, 0);
  if (std::any_of(padding, mask.end(), [](TokenId attended) { return attended != 0; })) {
    throw InputError("attention_mask hides tokens before the sample's end; remove the padding, as none is needed");
  }
  std::fill(tokens.labels.begin() + (padding - mask.begin()), tokens.labels.end(), kUntrained);
  return {std::move(tokens)};
}

EncodedRow encode_chat(const Json& messages, const Json& variables, const ChatFormat& format) {
  if (has_empty_answer(messages)) return {.has_empty_answer = true};
  if (std::ranges::none_of(messages, is_answer)) return {};
  EncodedChat chat = format.encode_chat(messages, variables);
  return {.tokens = std::move(chat.tokens),
          .has_empty_answer = chat.has_empty_answer,
          .lost_tool_calls = chat.lost_tool_calls};
}

// A row's other columns, such as `tools`, except those that would replace what every template is given.
Json template_variables(const Json& row, const Columns& columns, const ChatFormat& format) {
  Json variables = Json::object();
  for (const auto& cell : row.items()) {
    const std::string& name = cell.key();
    const bool is_reserved = name == columns.input || name == "messages" || name == "add_generation_prompt" ||
                             format.tokenizer().special_tokens().contains(name);
    if (is_reserved || is_empty_cell(cell.value())) continue;
    variables[name] = name == "tools" ? as_list(cell.value(), name) : cell.value();
  }
  return variables;
}

}  // namespace

EncodedRow encode_row(const Json& row, const Columns& columns, const ChatFormat& format) {
  check_passed_over_columns(row, columns);
  if (columns.format == Format::kTokens) return encode_tokens(row, columns);
  if (columns.format == Format::kMessages) {
    const Json messages = checked_messages(as_list(required_cell(row, columns.input), columns.input));
    return encode_chat(messages, template_variables(row, columns, format), format);
  }
  const std::string input = text_cell(row, columns.input);
  if (columns.format == Format::kText) {
    return is_blank(input) ? EncodedRow{.has_empty_answer = true} : EncodedRow{format.encode_text(input)};
  }
  const std::string answer = text_cell(row, columns.answer);
  EncodedRow encoded = encode_chat(Json::array({make_message("user", input), make_message("assistant", answer)}),
                                   Json::object(), format);
  encoded.has_empty_prompt = is_blank(input);
  return encoded;
}

}  // namespace shardtune::data
