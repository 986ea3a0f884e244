#include "data/encode/prompt_row.h"

#include <algorithm>
#include <utility>

#include "data/column_roles.h"
#include "data/encode/question_row.h"
#include "data/encode/token_row.h"
#include "data/read/cells.h"
#include "data/read/json_row.h"
#include "data/schema/conventions.h"
#include "data/schema/messages.h"
#include "data/schema/task_columns.h"
#include "data/schema/verdict.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

// What has no spelling in JSON, such as the bytes of a file, becomes null.
void drop_unreadable(Json& value) {
  if (value.is_binary()) value = nullptr;
  if (!value.is_structured()) return;
  for (Json& item : value) drop_unreadable(item);
}

Json row_for_rewards(const Row& row, const DataOptions& options) {
  Json cells = row.cells;
  for (const std::string& column : row.spelt_numbers) {
    const auto cell = cells.find(renamed(column, options));
    if (cell == cells.end() || !cell->is_string()) continue;
    if (Json number = Json::parse(cell->get<std::string>(), nullptr, false); number.is_number()) *cell = number;
  }
  drop_unreadable(cells);
  return cells;
}

std::string content_of_last(const Json& messages) {
  const Json content = messages.empty() ? Json() : messages.back().value("content", Json());
  return content.is_string() ? content.get<std::string>() : "";
}

// A list of one answer is that answer, and any other list or object is its JSON.
std::string as_expected(const Json& cell) {
  if (cell.is_array() && cell.size() == 1) return as_expected(cell.front());
  if (cell.is_null() || (cell.is_structured() && cell.empty())) return "";
  return cell.is_string() ? cell.get<std::string>() : spaced_json(cell);
}

bool is_labelled_bad(const Json& cells) {
  return std::ranges::any_of(columns_named(cells, roles::kVerdict.usual_names),
                             [&](const std::string& column) { return verdict_word(cells.at(column)) == "false"; });
}

std::string text_of_ids(std::span<const TokenId> ids, const ChatFormat& format, bool skips_special) {
  const auto is_known = [&](TokenId id) { return id < format.tokenizer().size(); };
  const bool can_decode = format.has_tokenizer() && std::ranges::all_of(ids, is_known);
  return can_decode ? format.tokenizer().decode(ids, skips_special) : "";
}

// The cell may hold a chat, of which the last message is the answer.
std::string expected_in_cell(Json cell, const std::string& column, const DataOptions& options) {
  const Json alone = {{column, cell}};
  required_cell(alone, column);  // Refuses a date, say.
  const Json& first = cell.is_array() && !cell.empty() ? cell.front() : cell;
  const bool is_message =
      (first.contains("role") && first.contains("content")) || (first.contains("from") && first.contains("value"));
  if (is_message || cell.is_string()) {
    const Json messages = ChatReader(options, /*writes_tool_calls=*/true).messages_in(alone, column);
    if (!messages.is_null()) return content_of_last(messages);
  }
  drop_unreadable(cell);
  return as_expected(cell);
}

// The first row may just have left the key out.
std::string expected_column(const Row& row, const Columns& columns) {
  return columns.expected.empty() ? usual_expected(row.cells, columns) : columns.expected;
}

// The members of a list of texts. Any other list, such as one of numbers, is a single answer.
std::vector<std::string> alternatives_in(const Row& row, const Columns& columns, const DataOptions& options) {
  const std::string column = expected_column(row, columns);
  Json cell = column.empty() ? Json() : cell_or_member(row.cells, column);
  // A table's cell can hold a list only as text.
  const bool is_table = row.separator != 0 || row.shows_numbers;
  if (is_table && cell.is_string() && Json::accept(cell.get_ref<const std::string&>()))
    cell = parse_json_value(cell.get<std::string>());
  if (!cell.is_array() || !std::ranges::all_of(cell, &Json::is_string)) return {};
  std::vector<std::string> texts;
  for (const Json& text : cell) {
    if (!is_empty_cell(text)) texts.push_back(with_replacements(text.get<std::string>(), options));
  }
  return texts;
}

// An answer in a column of its own goes before one that ends the row's chat or its tokens.
std::string expected_in(const Row& row, const Asked& asked, const Columns& columns, const DataOptions& options,
                        const ChatFormat& format) {
  if (options.answer.empty() && is_labelled_bad(row.cells)) return "";
  const std::string column = expected_column(row, columns);
  if (column.empty() && columns.format == Format::kTokens) {
    const std::vector<TokenId> ids = unpadded_ids(row.cells, columns);
    return text_of_ids(std::span(ids).subspan(asked.question.tokens.size()), format, /*skips_special=*/true);
  }
  if (column.empty()) return with_replacements(content_of_last(asked.answers), options);
  const Json cell = cell_or_member(row.cells, column);
  if (column_key(column).ends_with("_ids"))
    return text_of_ids(as_ids(cell, column, /*are_labels=*/false), format, /*skips_special=*/true);
  return with_replacements(expected_in_cell(cell, column, options), options);
}

// Without the keys that say what of a message would be trained.
Json messages_for_rewards(Json messages) {
  for (Json& message : messages) {
    for (const char* key : {kUntrainedParts, kTrainedPrompt}) message.erase(key);
  }
  drop_unreadable(messages);
  return messages;
}

}  // namespace

EncodedRow encode_prompt(Row& row, const Columns& columns, const DataOptions& options, const ChatFormat& format) {
  Asked asked = ask_row(row, columns, options, {}, format);
  const std::vector<TokenId>& ids = asked.question.tokens;
  if (ids.empty()) return {};
  if (!asked.answers.empty() && (columns.format == Format::kPromptAnswer || columns.format == Format::kAlpaca)) {
    throw InputError(
        "{} ends in an assistant's message, which cannot be continued; remove it, or take it for the expected answer "
        "with data.format=messages {}",
        excerpt(columns.input), override_for(roles::kMessages, columns.input));
  }

  EncodedRow encoded{.opening = hash_of(ids)};
  encoded.tokens.append(ids, /*trained=*/false);
  if (const Json& messages = asked.chat.messages; !messages.is_null()) {
    encoded.system = system_text(messages);
    const Json thinking = asked.chat.variables.value(kThinkingVariable, Json());
    if (thinking.is_boolean()) encoded.thinking = thinking.get<bool>();
    encoded.opening = opening_of(messages);
    encoded.prompts = opening_of(messages, /*with_later_prompts=*/true);
    encoded.is_chat = true;
    encoded.has_tool_calls_as_text = asked.chat.has_tools_as_text;
  }
  if (columns.holds_ids) asked.text = text_of_ids(ids, format, /*skips_special=*/false);
  std::string expected = expected_in(row, asked, columns, options, format);
  encoded.prompt = Prompt{.prompt = asked.text ? Json(*asked.text) : messages_for_rewards(asked.chat.messages),
                          .expected = is_blank(expected) ? "" : std::move(expected),
                          .row = row_for_rewards(row, options),
                          .place = row.place.text(),
                          .continues = asked.question.continues};
  if (!encoded.prompt->expected.empty()) encoded.prompt->alternatives = alternatives_in(row, columns, options);
  return encoded;
}

}  // namespace shardtune::data
