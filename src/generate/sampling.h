#pragma once

#include <cstdint>
#include <span>

namespace shardtune::generate {

// How the next token is chosen. Applied in this order, as by transformers.
struct Sampling {
  double repetition_penalty = 1;
  double temperature = 0;  // 0 takes the likeliest token.
  int64_t top_k = 0;       // 0 keeps all.
  double top_p = 1;
  uint64_t seed = 0;
};

// `text` is the prompt and the completion so far, and `draw` tells this choice's random number from the others'.
// Overwrites `logits`. Throws RunError unless they are finite.
int32_t choose_token(std::span<float> logits, std::span<const int32_t> text, const Sampling& sampling, uint64_t draw);

}  // namespace shardtune::generate
