#include "data/encode/question_row.h"

#include <algorithm>

#include "data/encode/token_row.h"
#include "data/read/cells.h"
#include "data/schema/conventions.h"
#include "data/schema/media.h"
#include "data/schema/messages.h"
#include "data/schema/unused_columns.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

// Up to the last answer, if the row marks one.
std::vector<TokenId> ids_before_answer(const Json& cells, const Columns& columns) {
  const EncodedRow sample = encode_tokens(cells, columns);
  if (!sample.earlier.empty()) throw InputError("seq_lengths packs several samples into the row; give each its own");
  const auto is_trained = [](TokenId label) { return label != kUntrained; };
  const std::vector<TokenId>& labels = sample.tokens.labels;
  const auto last_trained = std::find_if(labels.rbegin(), labels.rend(), is_trained);
  const int64_t answer_start = labels.rend() - std::find_if_not(last_trained, labels.rend(), is_trained);
  std::vector<TokenId> ids = unpadded_ids(cells, columns);
  if (answer_start > 1) ids.resize(answer_start);  // One untrained token is only a BOS.
  return ids;
}

// A preference's chosen side may be the whole chat, which a prompt beside it only repeats.
Json turns_of_preference(RowChat& turns, const Row& row, const Columns& columns, const DataOptions& options) {
  ChatReader reader(options, columns.writes_tool_calls);
  Json chat = find_cell(row.cells, columns.answer) != nullptr ? reader.messages_in(row.cells, columns.answer) : Json();
  if (chat.empty() || is_answer(chat.front())) {
    if (columns.input.empty()) throw InputError("the row has answers but no prompt; name its column with data.prompt");
    return turns.turns_before_answer(columns.input);
  }
  turns.add_context(chat);
  const Json prompt = columns.input.empty() ? Json() : reader.messages_in(row.cells, columns.input);
  if (!is_system(chat.front()) && !prompt.empty() && is_system(prompt.front()))
    chat.insert(chat.begin(), prompt.front());
  return chat;
}

bool asks_nothing(const Json& messages) {
  return messages.empty() || is_system(messages.back()) ||
         (messages.back().at("role") == "user" && is_empty_cell(messages.back().at("content")));
}

// Alpaca's words would hide that there is no instruction.
bool lacks_instruction(const Row& row, const Columns& columns) {
  const auto is_empty = [&](const std::string& column) {
    const Json* cell = find_cell(row.cells, column);
    return cell == nullptr || is_empty_cell(*cell);
  };
  return columns.format == Format::kAlpaca && is_empty(columns.input) &&
         std::ranges::all_of(columns.more_inputs, is_empty);
}

std::vector<TokenId> tokens_before_answer(const Chat& chat, const ChatFormat& format) {
  if (std::optional<std::vector<TokenId>> written = format.prompt_as_written(chat.messages)) return *std::move(written);
  return format.prompt_after(chat.messages, chat.variables);
}

}  // namespace

Asked ask_row(Row& row, const Columns& columns, const DataOptions& options, const Asking& asking,
              const ChatFormat& format) {
  standardise(row, options);
  refuse_media_columns(row.cells, columns, "the row");
  check_passed_over_columns(row.cells, columns);
  const bool has_head = options.is_labelled();
  if (columns.holds_ids)
    return {{has_head ? unpadded_ids(row.cells, columns) : ids_before_answer(row.cells, columns), /*continues=*/true}};

  RowChat turns(row, columns, options);
  const bool is_chat = columns.format == Format::kMessages || columns.format == Format::kShareGpt;
  if (!has_head && (asking.is_raw || columns.format == Format::kText)) {
    if (is_chat || columns.input.empty()) throw InputError("the row is a chat, which needs the template; remove --raw");
    const std::string text = with_replacements(turns.prompt_text(), options);
    if (is_blank(text)) return {};
    return {.question = {format.raw_prompt(text), /*continues=*/true}, .text = text};
  }

  Json messages = is_chat                                 ? turns.whole_chat()
                  : columns.format == Format::kPreference ? turns_of_preference(turns, row, columns, options)
                                                          : turns.turns_before_answer(columns.input);
  const bool is_text = !is_chat && !turns.has_prompt_messages() && messages.size() == 1;
  Asked asked{.answers = Json::array()};
  // A head judges a chat's answer too.
  while (!has_head && !messages.empty() && is_answer(messages.back())) {
    asked.answers.insert(asked.answers.begin(), std::move(messages.back()));
    messages.erase(messages.size() - 1);
  }
  if (asks_nothing(messages) || lacks_instruction(row, columns)) return {};
  Chat& chat = asked.chat = turns.complete(std::move(messages), format.tokenizer());
  if (is_text) asked.text = chat.messages.back().at("content").get<std::string>();
  if (asking.system) {
    std::erase_if(chat.messages.get_ref<Json::array_t&>(), is_system);
    chat.messages.insert(chat.messages.begin(), make_message("system", *asking.system));
  }
  asked.question.tokens = !has_head ? tokens_before_answer(chat, format)
                          : is_chat || asking.head_reads_chats
                              ? format.head_input_of_chat(chat.messages, chat.variables)
                              : format.head_input(chat.messages);
  return asked;
}

}  // namespace shardtune::data
