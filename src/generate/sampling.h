#pragma once

#include <cstdint>
#include <span>

#include "ops/sampling.h"

namespace shardtune::generate {

// How the next token is chosen. Applied in this order, as by transformers.
struct Sampling {
  // For the kernel. `text` is the prompt and the completion so far, which has `position` tokens.
  ops::RowSampling at(std::span<const int32_t> text, uint64_t lane, int64_t position) const;

  double repetition_penalty = 1;
  double temperature = 0;  // 0 takes the likeliest token, and gives its log-probability at 1.
  int64_t top_k = 0;       // 0 keeps all.
  double top_p = 1;
  uint64_t seed = 0;
};

}  // namespace shardtune::generate
