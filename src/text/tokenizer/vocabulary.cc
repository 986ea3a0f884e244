#include "text/tokenizer/vocabulary.h"

#include <fmt/format.h>

#include <algorithm>

namespace shardtune::text::tokenizer {

Vocabulary::Vocabulary(StringList tokens, std::vector<TokenId> ids, const Field& source, bool may_repeat)
    : tokens_(std::move(tokens)), ids_(std::move(ids)), position_of_token_(ids_.size()) {
  if (ids_.empty()) source.fail("expected an object of tokens and their ids, but found no token");
  position_of_id_.resize(std::ranges::max(ids_) + 1, -1);
  for (int32_t position = 0; position < count(); ++position) {
    const std::string_view text = tokens_[position];
    const auto matches = [&](uint32_t other) { return tokens_[other] == text; };
    if (!position_of_token_.put(std::hash<std::string_view>{}(text), matches, position) && !may_repeat) {
      source.fail(fmt::format("{:?} appears twice", text));
    }
    if (const auto other = token(ids_[position])) {
      source.fail(fmt::format("{:?} and {:?} both have id {}", *other, text, ids_[position]));
    }
    position_of_id_[ids_[position]] = position;
  }
}

std::optional<TokenId> Vocabulary::find(std::string_view token) const {
  const auto matches = [&](uint32_t position) { return tokens_[position] == token; };
  const auto position = position_of_token_.find(std::hash<std::string_view>{}(token), matches);
  return position ? std::optional(ids_[*position]) : std::nullopt;
}

std::optional<std::string_view> Vocabulary::token(TokenId id) const {
  if (id < 0 || id >= id_limit() || position_of_id_[id] < 0) return std::nullopt;
  return tokens_[position_of_id_[id]];
}

}  // namespace shardtune::text::tokenizer
