#pragma once

#include <bitset>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/tokenizer/vocabulary.h"

namespace shardtune::text::tokenizer {

// A token that is found in the text as a whole, before the model sees what lies around it.
struct AddedToken {
  std::string content;
  bool special = false;
  bool normalized = false;   // Looked for after normalizing, in its own normalized spelling.
  bool single_word = false;  // Only where no word character touches it.
  bool lstrip = false;       // Takes in the whitespace before it.
  bool rstrip = false;       // Takes in the whitespace after it.
};

// From an object with those keys. `special` is the default for its key.
AddedToken read_added_token(const Field& field, bool special = false);

// The added tokens and their ids.
class AddedTokens {
 public:
  // Numbers the token as Python does, whatever id its file states: a known text keeps its id and takes the new
  // settings, and another gets the next id after the vocabulary. An empty text is ignored.
  std::optional<TokenId> add(const AddedToken& token, const Vocabulary& vocabulary);

  std::optional<TokenId> find(std::string_view content) const;
  const AddedToken* get(TokenId id) const;  // Null if there is none.
  const std::map<TokenId, AddedToken>& by_id() const { return tokens_; }
  TokenId id_limit() const { return tokens_.empty() ? 0 : tokens_.rbegin()->first + 1; }

 private:
  std::map<TokenId, AddedToken> tokens_;
  std::map<std::string, TokenId, std::less<>> ids_;
};

struct Segment {
  TextSpan span;
  std::optional<TokenId> id;  // Nothing for plain text.
};

// Finds added tokens in a text: the leftmost first, and the longest among those.
class TokenFinder {
 public:
  void add(std::string_view spelling, TokenId id, const AddedToken& token);

  // The tokens and the text between them, in order. No segment is empty.
  std::vector<Segment> split(std::string_view text) const;

 private:
  struct Entry {
    TokenId id;
    size_t length;
    bool single_word;
    bool lstrip;
    bool rstrip;
  };

  const Entry* longest_at_start(std::string_view text) const;

  // A trie. Node 0 is the root, and an edge's key is node * 256 + byte.
  std::unordered_map<size_t, size_t> edges_;
  std::vector<std::optional<Entry>> nodes_{std::nullopt};
  std::bitset<256> first_bytes_;
};

}  // namespace shardtune::text::tokenizer
