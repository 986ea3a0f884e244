#include "data/row_encoder.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "data/cells.h"
#include "data/labels.h"
#include "data/messages.h"
#include "data/preference_row.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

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

int64_t unpadded_length(const Json& row, size_t tokens) {
  const std::vector<TokenId> mask = list_beside_ids(row, "attention_mask", std::vector(tokens, 1));
  const auto padding = std::ranges::find(mask, 0);
  if (std::any_of(padding, mask.end(), [](TokenId attended) { return attended != 0; })) {
    throw InputError("attention_mask hides tokens before the sample's end; remove the padding, as none is needed");
  }
  return padding - mask.begin();
}

EncodedRow encode_tokens(const Json& row, const Columns& columns) {
  LabelledTokens tokens;
  tokens.input_ids = as_ids(required_cell(row, columns.input), columns.input, false);
  tokens.labels = list_beside_ids(row, "labels", tokens.input_ids);
  // Padding at the end can stay, since no trained token attends to it.
  std::fill(tokens.labels.begin() + unpadded_length(row, tokens.labels.size()), tokens.labels.end(), kUntrained);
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
    const bool is_reserved = name == columns.input || name == columns.label || name == "messages" ||
                             name == "add_generation_prompt" || format.tokenizer().special_tokens().contains(name);
    if (is_reserved || is_empty_cell(cell.value())) continue;
    variables[name] = name == "tools" ? as_list(cell.value(), name) : cell.value();
  }
  return variables;
}

// A head reads the last token, so a text gets no EOS and loses its padding: transformers' pipelines see the same.
EncodedRow encode_labelled(const Json& row, const Columns& columns, const ChatFormat& format) {
  EncodedRow encoded{.label = label_in(row, columns.label)};
  std::vector<TokenId> ids;
  if (columns.format == Format::kTokens) {
    ids = as_ids(required_cell(row, columns.input), columns.input, false);
    ids.resize(unpadded_length(row, ids.size()));
  } else if (columns.format == Format::kMessages) {
    const Json messages = checked_messages(as_list(required_cell(row, columns.input), columns.input));
    const Json variables = template_variables(row, columns, format);
    if (!messages.empty()) ids = format.encode_chat(messages, variables, messages.size()).tokens.input_ids;
  } else if (const std::string text = text_cell(row, columns.input); !is_blank(text)) {
    ids = format.raw_prompt(text);
  }
  encoded.tokens.append(ids, /*trained=*/false);
  encoded.has_empty_answer = ids.empty();
  return encoded;
}

}  // namespace

EncodedRow encode_row(const Json& row, const Columns& columns, const ChatFormat& format) {
  check_passed_over_columns(row, columns);
  if (!columns.label.empty()) return encode_labelled(row, columns, format);
  if (columns.format == Format::kPreference) return encode_preference(row, columns, format);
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
