#pragma once

#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "text/tokenizer/model.h"

namespace shardtune::text::tokenizer {

// The ranked rules of byte-pair encoding.
class Merges {
 public:
  // `pairs` holds each rule's left and right token in turn. Their join drops `prefix` from the right one.
  // A token that the vocabulary lacks is an InputError at `source`.
  Merges(const StringList& pairs, std::string_view prefix, const Vocabulary& vocabulary, const Field& source);

  // Joins neighbours until no rule fits: the lowest rank first, and the leftmost among equals. O(n log n).
  void apply(std::vector<Token>& tokens) const;

 private:
  struct Rule {
    TokenId left;
    TokenId right;
    TokenId joined;
  };

  std::optional<uint32_t> rank_of(TokenId left, TokenId right) const;

  std::vector<Rule> rules_;
  HashIndex ranks_;
};

}  // namespace shardtune::text::tokenizer
