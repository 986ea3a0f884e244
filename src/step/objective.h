#pragma once

#include <algorithm>
#include <numeric>
#include <span>

#include "unit/packed_batch.h"

namespace shardtune::step {

// A loss: a sum over samples, divided by a count over the whole step.
class Objective {
 public:
  virtual ~Objective() = default;

  virtual double count(const unit::Sample& sample) const = 0;

  // `log_probs` are those of the samples' trained tokens, in order. Returns the samples' sum, and sets `weights` to
  // its derivative by each token's negative log-probability.
  virtual double weigh(std::span<const unit::Sample* const> samples, std::span<const float> log_probs,
                       std::span<float> weights) const = 0;

  // Whether the weights are the same for any `log_probs`, and the sum is that of -weights * log_probs. The backward
  // pass then need not wait for a GPU to finish the forward pass, and `weigh` is given zeros.
  virtual bool is_linear() const { return false; }
};

// Cross-entropy in which every trained token weighs the same.
class TokenCrossEntropy final : public Objective {
 public:
  double count(const unit::Sample& sample) const override {
    int64_t tokens = 0;
    for (const unit::Sequence& sequence : sample) tokens += sequence.trained_tokens();
    return static_cast<double>(tokens);
  }

  double weigh(std::span<const unit::Sample* const> /*samples*/, std::span<const float> log_probs,
               std::span<float> weights) const override {
    std::ranges::fill(weights, 1.0F);
    return -std::accumulate(log_probs.begin(), log_probs.end(), 0.0);
  }

  bool is_linear() const override { return true; }
};

}  // namespace shardtune::step
