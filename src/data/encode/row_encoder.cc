#include "data/encode/row_encoder.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "data/encode/long_text.h"
#include "data/encode/preference_row.h"
#include "data/encode/prompt_row.h"
#include "data/encode/token_row.h"
#include "data/encode/unpaired_row.h"
#include "data/read/cells.h"
#include "data/schema/conventions.h"
#include "data/schema/labels.h"
#include "data/schema/media.h"
#include "data/schema/messages.h"
#include "data/schema/unused_columns.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

bool holds_chat(const Columns& columns) {
  return columns.format == Format::kMessages || columns.format == Format::kShareGpt;
}

// Leaves `encoded` without any if one is missing.
void read_labels(const Json& cells, const Columns& columns, const DataOptions& options, EncodedRow& encoded) {
  for (size_t i = 0; i < columns.labels.size(); ++i) {
    const std::string label = label_in(cells, columns.labels[i]);
    if (label.empty()) return encoded.targets.clear();
    if (options.task == Task::kNumber) {
      const std::string plain = composed(label, /*folded=*/true);
      if (plain == "nan" || plain == "n/a" || plain == "na" || plain == "#n/a" || plain == "null")
        return encoded.targets.clear();
      encoded.targets.push_back(columns.decimal_marks[i].read(plain.size() < label.size() ? plain : label));
    } else if (columns.labels.size() == 1 && options.task == Task::kClass) {
      encoded.label = label;
    } else if (const std::optional<bool> flag = as_flag(label)) {
      encoded.targets.push_back(*flag ? 1 : 0);
    } else {
      throw InputError(
          "{} is {}, but each of several classes is 0 or 1; correct it, or name one column with data.label",
          excerpt(columns.labels[i]), excerpt(label));
    }
  }
}

// A head reads the last token, so a text gets no EOS and loses its padding: transformers' pipelines see the same.
EncodedRow encode_labelled(const Row& row, const Columns& columns, const DataOptions& options,
                           const ChatFormat& format) {
  EncodedRow encoded;
  RowChat turns(row, columns, options);
  std::vector<TokenId> ids;
  if (columns.format == Format::kTokens) {
    ids = unpadded_ids(row.cells, columns);
  } else if (holds_chat(columns)) {
    const Chat chat = turns.complete(turns.whole_chat(), format.tokenizer());
    encoded.system = system_text(chat.messages);
    if (!chat.messages.empty()) ids = format.head_input_of_chat(chat.messages, chat.variables);
    encoded.opening = opening_of(chat.messages);
  } else if (!options.skip_empty || !is_blank(turns.prompt_text())) {
    const Json messages = turns.complete(turns.turns_before_answer(columns.input), format.tokenizer()).messages;
    encoded.system = system_text(messages);
    ids = format.head_input(messages);
    encoded.opening = opening_of(messages);
  }
  if (!ids.empty()) read_labels(row.cells, columns, options, encoded);
  if (encoded.opening == 0) encoded.opening = hash_of(ids);
  encoded.tokens.append(ids, /*trained=*/false);
  encoded.has_empty_answer = ids.empty();
  return encoded;
}

EncodedRow encode_text(const Row& row, const Columns& columns, const DataOptions& options, const ChatFormat& format) {
  if (column_key(columns.input) == "segments")
    return encode_segments(required_cell(row.cells, columns.input), format.tokenizer());
  Json text = with_replacements(RowChat(row, columns, options).prompt_text(), options);
  shorten_long_texts(text, options.length_limit(), format.tokenizer(), /*spares_json=*/false);
  if (options.skip_empty && is_empty_cell(text)) return {.has_empty_answer = true};
  EncodedRow encoded{format.encode_text(text.get_ref<const std::string&>())};
  encoded.opening = hash_of(encoded.tokens.input_ids);
  return encoded;
}

EncodedRow encode_exchange(const Row& row, const Columns& columns, const DataOptions& options,
                           const ChatFormat& format) {
  RowChat turns(row, columns, options);
  Json messages = turns.turns_before_answer(columns.input);
  const bool has_empty_prompt = messages.empty() || is_empty_cell(messages.back().value("content", Json("call")));
  Json answer = turns.answer_in(columns.answer);
  if (answer.empty()) return {.has_empty_answer = true};
  // Answers among a prompt's messages are only context, as in TRL. So are all before the one that a label judges.
  const bool is_only_answer = turns.has_prompt_messages() || columns.task == Task::kUnpaired;
  const std::optional<size_t> trained = is_only_answer ? std::optional(answer.size()) : std::nullopt;
  for (Json& message : answer) messages.push_back(std::move(message));
  EncodedRow encoded = encode_chat(turns.complete(std::move(messages), format.tokenizer()), options, format, trained);
  encoded.has_empty_prompt = has_empty_prompt;
  return encoded;
}

EncodedRow encode_cells(const Row& row, const Columns& columns, const DataOptions& options, const ChatFormat& format) {
  if (!columns.labels.empty()) return encode_labelled(row, columns, options, format);
  if (columns.format == Format::kPreference) return encode_preference(row, columns, options, format);
  if (columns.format == Format::kTokens) return encode_tokens(row.cells, columns);
  if (columns.format == Format::kText) return encode_text(row, columns, options, format);
  if (columns.holds_ids) return encode_completion_ids(row.cells, columns);
  if (is_bad_answer(row.cells, columns, options)) return {.is_bad_answer = true};
  if (!holds_chat(columns)) return encode_exchange(row, columns, options, format);
  RowChat turns(row, columns, options);
  const std::optional<size_t> trained = columns.task == Task::kUnpaired ? std::optional<size_t>(1) : std::nullopt;
  return encode_chat(turns.complete(turns.whole_chat(), format.tokenizer()), options, format, trained);
}

EncodedRow encode_answers(Row& row, const Columns& columns, const DataOptions& options, const ChatFormat& format) {
  if (!columns.holds_ids)
    shorten_long_texts(row.cells, options.length_limit(), format.tokenizer(), /*spares_json=*/true);
  check_passed_over_columns(row.cells, columns);
  EncodedRow encoded = encode_cells(row, columns, options, format);
  if (columns.task == Task::kUnpaired) finish_unpaired(encoded, row.cells, columns, format);
  return encoded;
}

ChatRules rules_for(const Json& messages, const DataOptions& options, size_t first_trained) {
  ChatRules rules{first_trained, options.train_on == TrainOn::kAll, options.length_limit(), !options.ignores_weights};
  if (rules.trains_prompts) rules.first_trained = 0;
  for (size_t i = first_trained; options.train_on == TrainOn::kLastAnswer && i < messages.size(); ++i) {
    if (is_answer(messages[i])) rules.first_trained = i;
  }
  return rules;
}

}  // namespace

uint64_t hash_of(std::span<const TokenId> ids) {
  return std::hash<std::string_view>()({reinterpret_cast<const char*>(ids.data()), ids.size_bytes()});
}

uint64_t opening_of(const Json& messages, bool with_later_prompts) {
  uint64_t hash = 0;
  for (bool was_asked = false; const Json& message : messages) {
    if (is_answer(message) && was_asked && !with_later_prompts) break;
    if (is_answer(message)) continue;
    was_asked |= !is_system(message);
    const auto content = message.find("content");
    if (content == message.end() || !content->is_string()) continue;
    hash = 31 * hash + std::hash<std::string>()(column_key(content->get_ref<const std::string&>()));
  }
  return hash;
}

EncodedRow encode_chat(Chat chat, const DataOptions& options, const ChatFormat& format, std::optional<size_t> trained) {
  Json& messages = chat.messages;
  const size_t first_trained = messages.size() - std::min(trained.value_or(messages.size()), messages.size());
  if (options.skip_empty && has_empty_answer(messages, first_trained)) return {.has_empty_answer = true};
  if (std::ranges::none_of(messages, is_answer)) return {};
  for (Json& message : messages) {
    if (!has_tool_calls(message) && message.at("content").is_null()) message["content"] = "";
  }
  shorten_long_texts(messages, options.length_limit(), format.tokenizer(), /*spares_json=*/false);
  const ChatRules rules = rules_for(messages, options, first_trained);
  EncodedRow row{.system = system_text(messages),
                 .opening = opening_of(messages),
                 .prompts = opening_of(messages, /*with_later_prompts=*/true),
                 .is_chat = true,
                 .has_tool_calls_as_text = chat.has_tools_as_text};
  const std::optional<LabelledTokens> joined =
      options.task == Task::kUnpaired ? as_one_text(messages, format) : std::nullopt;
  EncodedChat encoded = format.encode_chat(std::move(messages), chat.variables, rules);
  row.tokens = joined.value_or(std::move(encoded.tokens));
  row.earlier = std::move(encoded.earlier);
  row.thinking = encoded.thinking;
  return row;
}

EncodedRow encode_row(Row& row, const Columns& columns, const DataOptions& options, const ChatFormat& format) {
  if (row.passage) return {format.encode_passage(row.text, *row.passage)};
  standardise(row, options);
  refuse_media_columns(row.cells, columns, "the row");
  for (const Json& cells : row.earlier) refuse_media_columns(cells, columns, "a row before it in its chain");
  EncodedRow encoded = columns.task == Task::kPrompts ? encode_prompt(row, columns, options, format)
                                                      : encode_answers(row, columns, options, format);
  const Json* context = columns.context.empty() ? nullptr : find_cell(row.cells, columns.context);
  encoded.has_context = context != nullptr && !is_empty_cell(*context);
  return encoded;
}

}  // namespace shardtune::data
