#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "text/tokenizer/vocabulary.h"

namespace shardtune::text::tokenizer {

// A token, and the bytes of its word that it covers.
struct Token {
  TokenId id = 0;
  uint32_t begin = 0;
  uint32_t end = 0;
};

// The "model" of a `tokenizer.json`, which cuts one word at a time into tokens.
class Model {
 public:
  Model() = default;
  Model(const Model&) = delete;
  Model& operator=(const Model&) = delete;
  virtual ~Model() = default;

  virtual const Vocabulary& vocabulary() const = 0;

  // Replaces `tokens` with those of `word`. Safe to call from several threads.
  virtual void encode(std::string_view word, std::vector<Token>& tokens) const = 0;
};

// BPE or Unigram. Takes the vocabulary out of `document`.
std::unique_ptr<const Model> read_model(Document& document);

// The tokens "<0x00>" to "<0xFF>", in which a model with `byte_fallback` spells what its vocabulary lacks.
class ByteTokens {
 public:
  ByteTokens(const Vocabulary& vocabulary, bool byte_fallback);

  bool can_spell(std::string_view bytes) const;
  TokenId operator[](unsigned char byte) const { return ids_[byte]; }

 private:
  std::array<TokenId, 256> ids_{};  // Negative where there is no fallback.
};

}  // namespace shardtune::text::tokenizer
