#include "data/encode/unpaired_row.h"

#include <algorithm>

#include "data/read/cells.h"
#include "data/schema/labels.h"
#include "data/schema/messages.h"
#include "data/schema/verdict.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

// The completion starts where the tokens part from those of the prompt alone, as one may span both texts.
LabelledTokens after_prompt(std::string_view prompt, std::string_view whole, const ChatFormat& format) {
  LabelledTokens tokens = format.encode_text(whole);
  const auto shared = std::ranges::mismatch(tokens.input_ids, format.raw_prompt(prompt)).in1 - tokens.input_ids.begin();
  std::fill_n(tokens.labels.begin(), shared, kUntrained);
  return tokens;
}

// What two whole texts open with, short of a space before the first difference.
std::string_view common_prompt(std::string_view one, std::string_view other) {
  size_t length = std::ranges::mismatch(one, other).in1 - one.begin();
  const bool differs = length < std::min(one.size(), other.size());
  if (length > 0 && (!differs || one[length - 1] == ' ')) --length;
  return one.substr(0, utf8_length(one.substr(0, length)));
}

void train_to_end(LabelledTokens& tokens) {
  const auto first = std::ranges::find_if(tokens.labels, [](TokenId label) { return label != kUntrained; });
  std::copy(tokens.input_ids.begin() + (first - tokens.labels.begin()), tokens.input_ids.end(), first);
}

// Leaves the row without targets if it has no label.
void read_verdict(EncodedRow& encoded, const Json& cells, const Columns& columns) {
  const Json* cell = find_cell(cells, columns.verdict);
  std::string word = cell == nullptr ? "" : verdict_word(*cell);
  if (!columns.verdict_names.empty() && !word.empty()) {
    if (word == "-1") return;  // As datasets marks a row without one.
    if (const std::optional<int64_t> index = find_class(word, columns.verdict_names))
      word = verdict_word(columns.verdict_names[*index]);
  }
  if (word.empty() || word == "nan" || word == "n/a" || word == "na" || word == "#n/a" || word == "null") return;
  const std::optional<bool> is_good = as_verdict(word);
  if (!is_good) {
    throw InputError(
        "{} is {}, which is neither good nor bad; write true or false, 1 or 0, yes or no, or good or bad, or name "
        "another column with data.label",
        excerpt(columns.verdict), excerpt(word));
  }
  encoded.label = word;
  encoded.targets = {*is_good ? 1.0F : 0.0F};
}

}  // namespace

std::optional<LabelledTokens> as_one_text(const Json& messages, const ChatFormat& format) {
  if (format.has_template() || !format.default_system().empty() || messages.size() != 2) return std::nullopt;
  const auto is_plain = [](const Json& message) { return message.size() == 2 && message.contains("content"); };
  if (!std::ranges::all_of(messages, is_plain) || is_answer(messages[0]) || !is_answer(messages[1]))
    return std::nullopt;
  const auto& prompt = messages[0].at("content").get_ref<const std::string&>();
  return after_prompt(prompt, prompt + messages[1].at("content").get_ref<const std::string&>(), format);
}

EncodedRow encode_completion_ids(const Json& cells, const Columns& columns) {
  const auto ids = [&](const std::string& column) { return as_ids(required_cell(cells, column), column, false); };
  EncodedRow encoded;
  encoded.tokens.append(ids(columns.input), /*trained=*/false);
  encoded.opening = hash_of(encoded.tokens.input_ids);
  encoded.tokens.append(ids(columns.answer), /*trained=*/true);
  return encoded;
}

void finish_unpaired(EncodedRow& encoded, const Json& cells, const Columns& columns, const ChatFormat& format) {
  if (!encoded.earlier.empty()) {
    if (columns.holds_ids) throw InputError("seq_lengths packs several samples under one label; give each its own row");
    throw InputError(
        "{} has several answers, and the chat template rewrites the earlier ones, so they cannot be scored as one; set "
        "data.train_on=last_answer",
        excerpt(columns.answer));
  }
  const bool is_pair = columns.format == Format::kPreference;
  if (!is_pair) read_verdict(encoded, cells, columns);
  if (columns.holds_ids) return;
  if (is_pair && !encoded.is_chat && !encoded.tokens.input_ids.empty()) {
    const std::string chosen = text_cell(cells, columns.answer);
    const std::string rejected = text_cell(cells, columns.rejected);
    encoded.tokens = after_prompt(common_prompt(chosen, rejected), chosen, format);
    encoded.rejected = after_prompt(common_prompt(chosen, rejected), rejected, format);
  }
  train_to_end(encoded.tokens);
  train_to_end(encoded.rejected);
}

}  // namespace shardtune::data
