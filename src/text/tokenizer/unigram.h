#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/model.h"

namespace shardtune::text::tokenizer {

// SentencePiece's unigram model. Each token has a log-probability as its score, and a word is cut into the tokens whose
// scores have the highest sum.
class Unigram final : public Model {
 public:
  // Takes the vocabulary out of `document`.
  explicit Unigram(Document& document);

  const Vocabulary& vocabulary() const override { return vocabulary_; }
  void encode(std::string_view word, std::vector<Token>& tokens) const override;

 private:
  // Of a trie over the tokens' bytes. Node 0 is the root, and a node's children lie together, sorted by their byte.
  struct Node {
    TokenId id = -1;  // Of the token that ends here, if any.
    uint32_t first_child = 0;
    uint16_t children = 0;
    unsigned char byte = 0;
  };

  // The best cut of a word's first bytes: its score, and its last token.
  struct Path {
    double score = 0;
    TokenId id = -1;  // Negative while there is none.
    uint32_t begin = 0;
  };

  void build_trie();
  const Node* child_of(const Node& node, unsigned char byte) const;
  std::vector<Path> best_paths(std::string_view word) const;
  TokenId unknown_id(std::string_view character) const;

  Vocabulary vocabulary_;
  std::vector<double> scores_;  // By id.
  double unknown_score_;
  std::optional<TokenId> unknown_;
  std::string unknown_place_;
  ByteTokens bytes_;
  std::vector<Node> trie_;
};

}  // namespace shardtune::text::tokenizer
