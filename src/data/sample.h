#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

#include "base/error.h"
#include "text/tokenizer.h"

namespace shardtune::data {

using text::TokenId;

constexpr TokenId kUntrained = -100;

inline TokenId required_eos(const text::Tokenizer& tokenizer) {
  if (const std::optional<TokenId> eos = tokenizer.eos_id()) return *eos;
  throw InputError("the model names no token that ends a text; set eos_token in its tokenizer_config.json");
}

// A view of one sample. Labels are unshifted: labels[i] is predicted from input_ids[0..i), so labels[0] never is.
struct Sample {
  std::span<const TokenId> input_ids;
  std::span<const TokenId> labels;

  int64_t size() const { return std::ssize(input_ids); }
  int64_t trained_tokens() const {
    if (labels.empty()) return 0;
    return size() - 1 - std::ranges::count(labels.subspan(1), kUntrained);
  }
  Sample slice(int64_t begin, int64_t max_length) const {
    const int64_t length = std::min(max_length, size() - begin);
    return {input_ids.subspan(begin, length), labels.subspan(begin, length)};
  }
};

// Tokens with their labels, owned.
struct LabelledTokens {
  std::vector<TokenId> input_ids;
  std::vector<TokenId> labels;

  Sample view() const { return {input_ids, labels}; }
  void append(std::span<const TokenId> ids, bool trained) {
    input_ids.insert(input_ids.end(), ids.begin(), ids.end());
    for (const TokenId id : ids) labels.push_back(trained ? id : kUntrained);
  }
};

}  // namespace shardtune::data
