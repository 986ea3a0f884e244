#include "text/tokenizer/merges.h"

#include <fmt/format.h>

#include <queue>

namespace shardtune::text::tokenizer {
namespace {

constexpr TokenId kAbsorbed = -1;

// Orders as the pair does.
uint64_t pack(uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; }

}  // namespace

Merges::Merges(const StringList& pairs, std::string_view prefix, const Vocabulary& vocabulary, const Field& source)
    : ranks_(pairs.size() / 2) {
  rules_.reserve(pairs.size() / 2);
  std::string joined;
  for (size_t rank = 0; rank < pairs.size() / 2; ++rank) {
    const std::string_view left = pairs[2 * rank];
    const std::string_view right = pairs[2 * rank + 1];
    const auto id_of = [&](std::string_view token) {
      if (const auto id = vocabulary.find(token)) return *id;
      source.fail(fmt::format("the merge of {:?} and {:?} needs {:?}, which model.vocab lacks", left, right, token));
    };
    if (!right.starts_with(prefix)) {
      source.fail(fmt::format("{:?} is merged onto {:?} but lacks the continuing_subword_prefix", right, left));
    }
    joined.assign(left).append(right.substr(prefix.size()));
    const Rule rule{id_of(left), id_of(right), id_of(joined)};
    rules_.push_back(rule);
    // A pair that is listed twice has its later rank, as in Python.
    const auto matches = [&](uint32_t at) { return rules_[at].left == rule.left && rules_[at].right == rule.right; };
    ranks_.put(pack(rule.left, rule.right), matches, rank);
  }
}

std::optional<uint32_t> Merges::rank_of(TokenId left, TokenId right) const {
  return ranks_.find(pack(left, right),
                     [&](uint32_t rank) { return rules_[rank].left == left && rules_[rank].right == right; });
}

void Merges::apply(std::vector<Token>& tokens) const {
  const auto count = static_cast<int32_t>(tokens.size());
  if (count < 2) return;

  struct Neighbours {
    int32_t previous;
    int32_t next;
  };
  std::vector<Neighbours> links(count);
  std::vector<uint64_t> storage;
  storage.reserve(count);
  std::priority_queue candidates(std::greater{}, std::move(storage));  // Rank and left position.
  const auto propose = [&](int32_t left) {
    if (left < 0 || links[left].next == count) return;
    if (const auto rank = rank_of(tokens[left].id, tokens[links[left].next].id)) candidates.push(pack(*rank, left));
  };
  for (int32_t at = 0; at < count; ++at) {
    links[at] = {at - 1, at + 1};
    propose(at);
  }

  while (!candidates.empty()) {
    const Rule& rule = rules_[candidates.top() >> 32];
    const auto left = static_cast<int32_t>(candidates.top());
    candidates.pop();
    const int32_t right = links[left].next;
    const bool outdated = right == count || tokens[left].id != rule.left || tokens[right].id != rule.right;
    if (outdated) continue;
    tokens[left].id = rule.joined;
    tokens[left].end = tokens[right].end;
    tokens[right].id = kAbsorbed;
    links[left].next = links[right].next;
    if (links[left].next < count) links[links[left].next].previous = left;
    propose(links[left].previous);
    propose(left);
  }
  std::erase_if(tokens, [](const Token& token) { return token.id == kAbsorbed; });
}

}  // namespace shardtune::text::tokenizer
