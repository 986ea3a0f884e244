#include "data/encode/token_row.h"

#include <algorithm>

#include "data/read/cells.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

constexpr int64_t kShortestPrompt = 4;  // Less is only a BOS or a marker, which all samples share.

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

uint64_t opening_of_tokens(const LabelledTokens& tokens) {
  const auto length =
      std::ranges::find_if(tokens.labels, [](TokenId label) { return label != kUntrained; }) - tokens.labels.begin();
  return hash_of(length < kShortestPrompt ? std::span(tokens.input_ids) : std::span(tokens.input_ids).first(length));
}

}  // namespace

EncodedRow encode_tokens(const Json& row, const Columns& columns) {
  LabelledTokens tokens;
  tokens.input_ids = as_ids(required_cell(row, columns.input), columns.input, false);
  tokens.labels = list_beside_ids(row, "labels", tokens.input_ids);
  // Padding at the end can stay, since no trained token attends to it.
  std::fill(tokens.labels.begin() + unpadded_length(row, tokens.labels.size()), tokens.labels.end(), kUntrained);
  for (const char* name : {"completion_mask", "assistant_masks"}) {
    if (find_cell(row, name) == nullptr) continue;
    const std::vector<TokenId> mask = list_beside_ids(row, name, std::vector(tokens.labels.size(), 1));
    for (size_t i = 0; i < mask.size(); ++i) tokens.labels[i] = mask[i] == 0 ? kUntrained : tokens.labels[i];
  }
  EncodedRow encoded{.opening = opening_of_tokens(tokens)};
  const Json* packed = find_cell(row, "seq_lengths");
  int64_t done = 0;
  for (const TokenId length : packed == nullptr ? std::vector<TokenId>() : as_ids(*packed, "seq_lengths", false)) {
    if (length > tokens.view().size() - done)
      throw InputError("seq_lengths adds up to more than input_ids has; correct it");
    const Sample part = tokens.view().slice(std::exchange(done, done + length), length);
    encoded.earlier.push_back(
        {{part.input_ids.begin(), part.input_ids.end()}, {part.labels.begin(), part.labels.end()}});
  }
  if (!encoded.earlier.empty()) {
    if (done < unpadded_length(row, tokens.labels.size()))
      throw InputError("seq_lengths adds up to less than input_ids has; correct it");
    tokens = std::move(encoded.earlier.back());
    encoded.earlier.pop_back();
  }
  encoded.tokens = std::move(tokens);
  return encoded;
}

std::vector<TokenId> unpadded_ids(const Json& row, const Columns& columns) {
  std::vector<TokenId> ids = as_ids(required_cell(row, columns.input), columns.input, false);
  ids.resize(unpadded_length(row, ids.size()));
  return ids;
}

EncodedRow encode_segments(const Json& cell, const text::Tokenizer& tokenizer) {
  EncodedRow encoded;
  for (const Json& segment : as_list(cell, "segments")) {
    const std::optional<bool> label = segment.contains("label") ? as_flag(segment.at("label")) : std::nullopt;
    if (!label || !segment.value("text", Json()).is_string()) {
      throw InputError(R"(a segment is {}; write each as {{"label": true, "text": "..."}})", excerpt(segment.dump()));
    }
    encoded.tokens.append(tokenizer.encode(segment.at("text").get_ref<const std::string&>()), *label);
  }
  encoded.opening = opening_of_tokens(encoded.tokens);
  return encoded;
}

}  // namespace shardtune::data
