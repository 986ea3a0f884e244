#pragma once

#include <optional>

#include "objective/objective.h"

namespace shardtune::objective {

// GRPO, on samples of one completion with its advantage A, and with a score for each token. With rho = pi / pi_old and
// d = log pi_ref - log pi, a token costs
//   -min(rho A, clip(rho) A) + beta (exp(d) - d - 1) rho.
// With a ratio for the sequence, the first term's rho is the geometric mean of its tokens'.
class Grpo final : public Objective {
 public:
  explicit Grpo(ObjectiveOptions options) : options_(std::move(options)) {}

  bool needs_reference() const override { return options_.needs_reference(); }
  double count(const unit::Sample& sample) const override;
  int64_t score_count(const unit::Sample& sample) const override { return sample[0].trained_tokens(); }
  void place_values(const unit::Sample& sample, int64_t first, std::vector<int64_t>& places) const override;
  double loss(const Scored& scored, std::span<double> slopes) const override;
  bool is_idle(const unit::Sample& sample) const override;
  bool has_figures() const override { return true; }
  Figures figures(const Scored& scored) const override;

 private:
  struct Token;

  std::vector<Token> tokens_of(const Scored& scored) const;

  ObjectiveOptions options_;
};

// Of the values that are there. The deviation is that of a sample, and 0 with fewer than two.
struct Spread {
  static Spread of(std::span<const std::optional<double>> values);

  int64_t count = 0;
  double mean = 0;
  double deviation = 0;
};

// `rewards` has a step's groups in turn, each of `options.completions()`. A completion with no reward has an advantage
// of 0, and so has every one of a group whose rewards are all alike.
std::vector<double> advantages(std::span<const std::optional<double>> rewards, const ObjectiveOptions& options);

}  // namespace shardtune::objective
