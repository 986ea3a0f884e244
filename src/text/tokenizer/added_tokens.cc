#include "text/tokenizer/added_tokens.h"

#include <algorithm>

#include "text/tokenizer/pattern.h"
#include "text/tokenizer/unicode.h"

namespace shardtune::text::tokenizer {
namespace {

bool touches_word(std::string_view text, TextSpan span) {
  return (span.begin > 0 && is_word_character(character_before(text, span.begin).code)) ||
         (span.end < text.size() && is_word_character(character_at(text, span.end).code));
}

}  // namespace

AddedToken read_added_token(const Field& field, bool special) {
  special = field["special"].boolean_or(special);
  return {.content = field["content"].string(),
          .special = special,
          .normalized = field["normalized"].boolean_or(!special),
          .single_word = field["single_word"].boolean_or(false),
          .lstrip = field["lstrip"].boolean_or(false),
          .rstrip = field["rstrip"].boolean_or(false)};
}

std::optional<TokenId> AddedTokens::add(const AddedToken& token, const Vocabulary& vocabulary) {
  if (token.content.empty()) return std::nullopt;
  const TokenId next_id = std::max(vocabulary.count(), id_limit());
  const TokenId id = find(token.content).value_or(vocabulary.find(token.content).value_or(next_id));
  tokens_[id] = token;
  ids_[token.content] = id;
  return id;
}

std::optional<TokenId> AddedTokens::find(std::string_view content) const {
  const auto found = ids_.find(content);
  return found == ids_.end() ? std::nullopt : std::optional(found->second);
}

const AddedToken* AddedTokens::get(TokenId id) const {
  const auto found = tokens_.find(id);
  return found == tokens_.end() ? nullptr : &found->second;
}

void TokenFinder::add(std::string_view spelling, TokenId id, const AddedToken& token) {
  if (spelling.empty()) return;
  first_bytes_.set(static_cast<unsigned char>(spelling.front()));
  size_t node = 0;
  for (const unsigned char byte : spelling) {
    const auto [edge, is_new] = edges_.try_emplace(node * 256 + byte, nodes_.size());
    if (is_new) nodes_.emplace_back();
    node = edge->second;
  }
  if (!nodes_[node]) nodes_[node] = Entry{id, spelling.size(), token.single_word, token.lstrip, token.rstrip};
}

const TokenFinder::Entry* TokenFinder::longest_at_start(std::string_view text) const {
  const Entry* longest = nullptr;
  size_t node = 0;
  for (const unsigned char byte : text) {
    const auto edge = edges_.find(node * 256 + byte);
    if (edge == edges_.end()) break;
    node = edge->second;
    if (const std::optional<Entry>& entry = nodes_[node]) longest = &*entry;
  }
  return longest;
}

std::vector<Segment> TokenFinder::split(std::string_view text) const {
  std::vector<Segment> segments;
  size_t done = 0;
  size_t stripped_to = 0;  // So that a long run of whitespace is scanned once.
  for (size_t at = 0; at < text.size();) {
    const Entry* token =
        first_bytes_[static_cast<unsigned char>(text[at])] ? longest_at_start(text.substr(at)) : nullptr;
    if (token == nullptr) {
      ++at;
      continue;
    }
    // As in Python, the search goes on from here even if the token is refused or takes in more.
    TextSpan span{at, at + token->length};
    at = span.end;
    if (token->single_word && touches_word(text, span)) continue;
    if (token->lstrip) {
      span.begin = done + skip_whitespace_backwards(text.substr(done), std::max(span.begin, done) - done);
    }
    if (token->rstrip) span.end = stripped_to = skip_whitespace(text, std::max(span.end, stripped_to));
    if (done < span.begin) segments.push_back({{done, span.begin}, std::nullopt});
    if (span.begin < span.end) segments.push_back({span, token->id});
    done = span.end;
  }
  if (done < text.size()) segments.push_back({{done, text.size()}, std::nullopt});
  return segments;
}

}  // namespace shardtune::text::tokenizer
