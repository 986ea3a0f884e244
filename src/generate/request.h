#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <optional>
#include <span>
#include <vector>

#include "generate/sampling.h"

namespace shardtune::generate {

using Tokens = std::vector<int32_t>;

struct Request {
  int64_t cache_rows() const { return std::ssize(prompt) + max_tokens; }

  Tokens prompt;  // Not empty.
  int64_t max_tokens = 0;
  uint64_t lane = 0;  // A draw depends on the seed, this and the token's position in the completion alone.
};

struct Completion {
  bool operator==(const Completion&) const = default;

  Tokens tokens;
  std::optional<int32_t> stop_token;  // If one ended it.
  // Of each token and then of the stop token, at the sampling temperature, and before top-k and top-p.
  std::vector<float> log_probs;
  double entropy = 0;  // Summed over the same places.
};

// A request with settings and listeners of its own. Each listener may be absent.
struct Order {
  Request request;
  Sampling sampling;
  Tokens stop_tokens;
  Tokens dictated;  // Taken in place of the first choices, for `on_logits` to hear. They get no log-probability.

  // Hears the model's own logits [vocabulary] before each token, a stop token too. They must come to the host for it.
  std::function<void(std::span<const float> logits)> on_logits;
  // Hears the completion after each new token, and returns whether to go on with it.
  std::function<bool(std::span<const int32_t> completion)> on_token;
  // Asked before each pass, even while it waits. It then ends as far as it has come.
  std::function<bool()> is_given_up;
  std::function<void(Completion)> on_end;
  // Heard in place of `on_end` if it alone cannot go on. Without this, the pass throws.
  std::function<void(const std::exception_ptr&)> on_failure;
};

}  // namespace shardtune::generate
