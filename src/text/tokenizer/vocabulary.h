#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "text/tokenizer.h"
#include "text/tokenizer/document.h"
#include "text/tokenizer/flat_containers.h"

namespace shardtune::text::tokenizer {

// The model's tokens and their ids, without the added ones. Ids may have gaps.
class Vocabulary {
 public:
  // An id that appears twice is an InputError at `source`. So is a token, unless `may_repeat`: then the last is found.
  Vocabulary(StringList tokens, std::vector<TokenId> ids, const Field& source, bool may_repeat = false);

  std::optional<TokenId> find(std::string_view token) const;
  std::optional<std::string_view> token(TokenId id) const;

  TokenId count() const { return static_cast<TokenId>(ids_.size()); }
  TokenId id_limit() const { return static_cast<TokenId>(position_of_id_.size()); }  // The highest id plus one.

 private:
  StringList tokens_;
  std::vector<TokenId> ids_;
  HashIndex position_of_token_;
  std::vector<int32_t> position_of_id_;  // Negative in a gap.
};

}  // namespace shardtune::text::tokenizer
