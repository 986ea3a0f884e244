#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "text/tokenizer/merges.h"
#include "text/tokenizer/model.h"

namespace shardtune::text::tokenizer {

// Byte-pair encoding.
class Bpe final : public Model {
 public:
  // Takes the vocabulary out of `document`.
  explicit Bpe(Document& document);

  const Vocabulary& vocabulary() const override { return vocabulary_; }

  // Each thread caches its own words.
  void encode(std::string_view word, std::vector<Token>& tokens) const override;

 private:
  struct Options {
    explicit Options(const Field& model);

    std::string prefix;  // On every character of a word but the first.
    std::string suffix;  // On the last.
    std::optional<std::string> unknown;
    std::string unknown_place;
    bool fuse_unknown = false;
    bool byte_fallback = false;
    bool ignore_merges = false;  // A word that is in the vocabulary is one token, whatever the merges say.
  };

  size_t next_cut(std::string_view word, size_t from) const;
  void encode_part(std::string_view part, uint32_t offset, std::vector<Token>& tokens) const;
  std::vector<Token> character_tokens(std::string_view word) const;
  TokenId unknown_id(std::string_view character) const;

  Options options_;
  Vocabulary vocabulary_;
  Merges merges_;
  ByteTokens bytes_;
  bool can_cut_ = false;
  std::unordered_set<char32_t> merged_with_marker_;  // Characters that a merge can join to a "▁" after them.
  uint64_t serial_;                                  // Tells a thread's cache whose words it holds.
};

}  // namespace shardtune::text::tokenizer
