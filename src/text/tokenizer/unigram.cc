#include "text/tokenizer/unigram.h"

#include <algorithm>
#include <queue>
#include <ranges>
#include <span>
#include <utility>

#include "base/error.h"
#include "text/tokenizer/unicode.h"

namespace shardtune::text::tokenizer {
namespace {

// By this much an unknown character scores below the rarest token.
constexpr double kUnknownPenalty = 10;

}  // namespace

Unigram::Unigram(Document& document)
    : vocabulary_(std::move(document.tokens), std::move(document.ids), document.root["model"]["vocab"],
                  /*may_repeat=*/true),
      scores_(std::move(document.scores)),
      unknown_score_(std::ranges::min(scores_) - kUnknownPenalty),
      bytes_(vocabulary_, document.root["model"]["byte_fallback"].boolean_or(false)) {
  const Field unknown = document.root["model"]["unk_id"];
  unknown_place_ = unknown.place();
  if (!unknown.is_null()) {
    unknown_ = unknown.integer();
    if (unknown.integer() >= vocabulary_.count()) unknown.fail(fmt::format("no token has id {}", unknown.integer()));
  }
  build_trie();
}

// Among sorted tokens those below a node lie together, so each node splits its run by the next byte.
void Unigram::build_trie() {
  using Entry = std::pair<std::string_view, TokenId>;
  std::vector<Entry> sorted;
  sorted.reserve(vocabulary_.count());
  for (TokenId id = 0; id < vocabulary_.count(); ++id) sorted.emplace_back(vocabulary_.token(id).value_or(""), id);
  std::ranges::sort(sorted);

  // For each node that has no children yet, in order: its tokens, and how many bytes they share.
  std::queue<std::pair<std::span<const Entry>, size_t>> runs;
  runs.emplace(sorted, 0);
  trie_.emplace_back();
  for (size_t node = 0; !runs.empty(); ++node, runs.pop()) {
    std::span<const Entry> run = runs.front().first;
    const size_t depth = runs.front().second;
    // Of a token that is listed twice, the last counts.
    for (; !run.empty() && run.front().first.size() == depth; run = run.subspan(1)) trie_[node].id = run.front().second;
    trie_[node].first_child = trie_.size();
    while (!run.empty()) {
      const char byte = run.front().first[depth];
      const auto end = std::ranges::find_if(run, [&](const Entry& entry) { return entry.first[depth] != byte; });
      trie_.push_back({.byte = static_cast<unsigned char>(byte)});
      ++trie_[node].children;
      runs.emplace(std::span(run.begin(), end), depth + 1);
      run = {end, run.end()};
    }
  }
}

const Unigram::Node* Unigram::child_of(const Node& node, unsigned char byte) const {
  const auto children = std::span(trie_).subspan(node.first_child, node.children);
  const auto found = std::ranges::lower_bound(children, byte, {}, &Node::byte);
  return found != children.end() && found->byte == byte ? &*found : nullptr;
}

// Viterbi: [word.size() + 1], by the byte at which a path ends. Starts are tried from the left and only a higher score
// replaces a path, so among equal ones that with the longest last token wins, as in the `tokenizers` library.
std::vector<Unigram::Path> Unigram::best_paths(std::string_view word) const {
  std::vector<Path> paths(word.size() + 1);
  const auto is_better = [&](double score, size_t end) { return paths[end].id < 0 || score > paths[end].score; };
  for_each_character(word, [&](const Character& character) {
    const auto begin = static_cast<uint32_t>(character.begin);
    bool is_token = false;
    const Node* node = trie_.data();
    for (size_t end = character.begin + 1; end <= word.size(); ++end) {
      node = child_of(*node, word[end - 1]);
      if (node == nullptr) break;
      if (node->id < 0) continue;
      is_token |= end == character.end;
      const double score = paths[begin].score + scores_[node->id];
      if (is_better(score, end)) paths[end] = {score, node->id, begin};
    }
    if (const double score = paths[begin].score + unknown_score_; !is_token && is_better(score, character.end))
      paths[character.end] = {score, unknown_id(word.substr(begin, character.end - begin)), begin};
  });
  return paths;
}

void Unigram::encode(std::string_view word, std::vector<Token>& tokens) const {
  expect(word.size() <= INT32_MAX, "a word whose positions fit 31 bits");
  tokens.clear();
  const std::vector<Path> paths = best_paths(word);
  // From the word's end to its start.
  for (auto end = static_cast<uint32_t>(word.size()); end > 0; end = tokens.back().begin) {
    Token token{paths[end].id, paths[end].begin, end};
    if (token.id != unknown_) {
      tokens.push_back(token);
      continue;
    }
    // Unknown neighbours become one token, or else bytes that each cover them all.
    while (token.begin > 0 && paths[token.begin].id == token.id) token.begin = paths[token.begin].begin;
    const std::string_view text = word.substr(token.begin, end - token.begin);
    if (const std::optional<TokenId> id = vocabulary_.find(text); id || !bytes_.can_spell(text)) {
      tokens.push_back({id.value_or(token.id), token.begin, end});
    } else {
      for (const char byte : std::views::reverse(text)) tokens.push_back({bytes_[byte], token.begin, end});
    }
  }
  std::ranges::reverse(tokens);
}

TokenId Unigram::unknown_id(std::string_view character) const {
  if (unknown_) return *unknown_;
  throw InputError("{}: model.vocab lacks {:?}, and no token is named to stand for it; set it to the id of one",
                   unknown_place_, character);
}

}  // namespace shardtune::text::tokenizer
