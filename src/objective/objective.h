#pragma once

#include <memory>
#include <span>
#include <vector>

#include "objective/options.h"
#include "unit/owned_sequence.h"
#include "unit/packed_batch.h"

// Objectives: from the model's scores for a sample to its loss, and to the slopes that the backward pass starts from.
namespace shardtune::objective {

// What a loss needs to know of the whole step, of which a rank or a replica sees only a part.
struct StepSize {
  double mean_tokens() const { return first_tokens / count; }

  // The share of a step that a part of it is.
  friend double operator/(const StepSize& part, const StepSize& whole) { return part.count / whole.count; }

  double count = 0;         // The objective's.
  double first_tokens = 0;  // The scored tokens of each sample's first sequence.
  double baseline = 0;      // The mean of log pi - log pi_ref over the objective's `baseline_sequences`, if it has any.
};

// A sample and what the model made of it.
struct Scored {
  const unit::Sample& sample;
  std::span<const double> scores;      // As the objective's `place_values` lays them out.
  std::span<const double> references;  // The reference model's, if the objective needs them.
  StepSize step;
};

// Means over a step that are logged beside its loss. Those of its parts add up to them.
struct Figures {
  static Figures sum(std::span<const Figures> parts) {
    Figures total;
    for (const Figures& part : parts) total += part;
    return total;
  }

  Figures& operator+=(const Figures& other) {
    kl += other.kl;
    clipped += other.clipped;
    return *this;
  }

  double kl = 0;
  double clipped = 0;  // The share of the tokens whose ratio was clipped.
};

// A loss: a sum over samples, divided by a count over the whole step.
class Objective {
 public:
  virtual ~Objective() = default;

  // The values that the model gives for one scored row.
  virtual int64_t width() const { return 1; }
  virtual bool needs_reference() const { return false; }
  virtual double count(const unit::Sample& /*sample*/) const { return 1; }

  // A sample's sequence as the model is to score it.
  virtual unit::Sequence as_scored(const unit::Sample& sample, size_t sequence) const { return sample[sequence]; }

  // A score is a sum of the model's values: log-probabilities of tokens, or a head's outputs. The second appends, for
  // each value of a sample in turn, `first` plus the index of its score. By default a sequence's rows are summed.
  virtual int64_t score_count(const unit::Sample& sample) const { return std::ssize(sample) * width(); }
  virtual void place_values(const unit::Sample& sample, int64_t first, std::vector<int64_t>& places) const;

  // Returns the sample's term of the sum, and sets `slopes` to its derivative by each score.
  virtual double loss(const Scored& scored, std::span<double> slopes) const = 0;

  // Whether the slopes are the same for any scores, and the loss is the sum of their products. The backward pass then
  // need not wait for a GPU to finish the forward pass, and `loss` is given zeros.
  virtual bool is_linear() const { return false; }

  // Whether the sample's loss and slopes are 0 whatever its scores, so that it need not go through the model.
  virtual bool is_idle(const unit::Sample& /*sample*/) const { return false; }

  // Texts that are scored before a step, with no gradient, for StepSize::baseline.
  virtual std::vector<unit::OwnedSequence> baseline_sequences(std::span<const unit::Sample> /*step*/) const {
    return {};
  }

  virtual bool has_figures() const { return false; }
  virtual Figures figures(const Scored& /*scored*/) const { return {}; }
};

// Cross-entropy in which every trained token weighs the same.
class TokenCrossEntropy final : public Objective {
 public:
  double count(const unit::Sample& sample) const override;
  double loss(const Scored& scored, std::span<double> slopes) const override;
  bool is_linear() const override { return true; }
};

std::unique_ptr<Objective> make_objective(const ObjectiveOptions& options, int64_t head_outputs);

double log_sum_exp(std::span<const double> logits);

}  // namespace shardtune::objective
