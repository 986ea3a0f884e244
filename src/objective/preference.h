#pragma once

#include "objective/objective.h"

namespace shardtune::objective {

// DPO and its forms, on samples of a chosen and a rejected sequence. With m the difference of their rewards:
//   dpo, cpo  -log sigmoid(m)      hinge  max(0, 1 - m)
//   simpo     -log sigmoid(m - gamma)      ipo    ((m per token - 1/2) / beta)^2
//   orpo      -beta log sigmoid(the difference of their log-odds), with probabilities that are means over the tokens
class Preference final : public Objective {
 public:
  explicit Preference(const ObjectiveOptions& options) : options_(options) {}

  bool needs_reference() const override { return options_.needs_reference(); }

  // ORPO's cross-entropy takes in the chosen side's prompt, whose log-probability is a third score.
  unit::Sequence as_scored(const unit::Sample& sample, size_t sequence) const override;
  int64_t score_count(const unit::Sample& sample) const override;
  void place_values(const unit::Sample& sample, int64_t first, std::vector<int64_t>& places) const override;

  double loss(const Scored& scored, std::span<double> slopes) const override;

  // Beta times the log-probability: less the reference's if there is one, and per token for SimPO and ORPO.
  double reward(const Scored& scored, size_t sequence) const;
  double beta() const { return options_.resolved_beta(); }

 private:
  bool scores_prompt() const { return options_.name == Loss::kOrpo; }

  ObjectiveOptions options_;
};

}  // namespace shardtune::objective
