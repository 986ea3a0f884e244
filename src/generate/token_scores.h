#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "text/tokenizer.h"

namespace shardtune::generate {

struct ScoredToken {
  int32_t id = 0;
  double logprob = 0;
};

// A token of a text, and the likeliest tokens for its place, from the best down.
struct TokenScores {
  // The log-softmax of the model's own `logits` [vocabulary], before any penalty or temperature.
  static TokenScores of(int32_t token, std::span<const float> logits, int64_t likeliest);

  ScoredToken token;
  std::vector<ScoredToken> likeliest;
};

// What the token adds in the middle of a text, which may be only part of a character.
std::string bytes_of_token(int32_t id, const text::Tokenizer& tokenizer);

}  // namespace shardtune::generate
