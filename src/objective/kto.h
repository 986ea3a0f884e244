#pragma once

#include "objective/objective.h"

namespace shardtune::objective {

// KTO, on samples of one sequence whose target is 1 if it is desirable. With r = log pi - log pi_ref, a desirable
// answer costs 1 - sigmoid(beta (r - z)) and another 1 - sigmoid(beta (z - r)), where z is the step's baseline, or 0 if
// that is less.
class Kto final : public Objective {
 public:
  explicit Kto(ObjectiveOptions options) : options_(std::move(options)) {}

  bool needs_reference() const override { return true; }
  double loss(const Scored& scored, std::span<double> slopes) const override;

  // Each prompt with the answer of the sample before it in the step. A sample that is alone has no other's to take.
  std::vector<unit::OwnedSequence> baseline_sequences(std::span<const unit::Sample> step) const override;

  bool has_figures() const override { return true; }
  Figures figures(const Scored& scored) const override;

  // beta r.
  double reward(const Scored& scored) const;

  // The tokens before the first that is trained.
  static int64_t prompt_length(const unit::Sequence& sequence);

 private:
  ObjectiveOptions options_;
};

}  // namespace shardtune::objective
