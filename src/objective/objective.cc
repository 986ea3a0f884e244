#include "objective/objective.h"

#include <algorithm>
#include <cmath>

#include "objective/grpo.h"
#include "objective/kto.h"
#include "objective/preference.h"

namespace shardtune::objective {
namespace {

// Every sample weighs the same, however long its answer.
class SampleCrossEntropy final : public Objective {
 public:
  double loss(const Scored& scored, std::span<double> slopes) const override {
    slopes[0] = -1 / static_cast<double>(scored.sample[0].trained_tokens());
    return slopes[0] * scored.scores[0];
  }

  bool is_linear() const override { return true; }
};

class Classification final : public Objective {
 public:
  Classification(int64_t classes, double smoothing) : classes_(classes), smoothing_(smoothing) {}

  int64_t width() const override { return classes_; }

  double loss(const Scored& scored, std::span<double> slopes) const override {
    const double normaliser = log_sum_exp(scored.scores);
    const auto label = static_cast<int64_t>(scored.sample[0].targets[0]);
    double sum = 0;
    for (int64_t i = 0; i < classes_; ++i) {
      const double wanted = (i == label ? 1 - smoothing_ : 0) + smoothing_ / static_cast<double>(classes_);
      sum += wanted * (normaliser - scored.scores[i]);
      slopes[i] = std::exp(scored.scores[i] - normaliser) - wanted;
    }
    return sum;
  }

 private:
  int64_t classes_;
  double smoothing_;
};

// The mean binary cross-entropy of the outputs.
class MultiLabel final : public Objective {
 public:
  MultiLabel(int64_t classes, double smoothing) : classes_(classes), smoothing_(smoothing) {}

  int64_t width() const override { return classes_; }

  double loss(const Scored& scored, std::span<double> slopes) const override {
    double sum = 0;
    for (int64_t i = 0; i < classes_; ++i) {
      const double logit = scored.scores[i];
      const double wanted = scored.sample[0].targets[i] * (1 - smoothing_) + smoothing_ / 2;
      sum += std::max(logit, 0.0) - wanted * logit + std::log1p(std::exp(-std::abs(logit)));
      slopes[i] = (1 / (1 + std::exp(-logit)) - wanted) / static_cast<double>(classes_);
    }
    return sum / static_cast<double>(classes_);
  }

 private:
  int64_t classes_;
  double smoothing_;
};

// The loss is the mean over the targets, in the labels' units. The slope is that of the loss in the head's units, so
// that neither the rate nor the clipping depends on how large the labels are.
class Regression final : public Objective {
 public:
  Regression(const ObjectiveOptions& options, int64_t targets)
      : targets_(targets),
        is_squared_(options.error == ObjectiveOptions::Error::kSquared),
        unit_(options.label_unit()) {}

  int64_t width() const override { return targets_; }

  double loss(const Scored& scored, std::span<double> slopes) const override {
    const auto count = static_cast<double>(targets_);
    double sum = 0;
    for (int64_t i = 0; i < targets_; ++i) {
      const double miss = unit_ * scored.scores[i] - scored.sample[0].targets[i];
      slopes[i] = (is_squared_ ? 2 * miss / unit_ : miss == 0 ? 0 : std::copysign(1.0, miss)) / count;
      sum += is_squared_ ? miss * miss : std::abs(miss);
    }
    return sum / count;
  }

 private:
  int64_t targets_;
  bool is_squared_;
  double unit_;
};

}  // namespace

void Objective::place_values(const unit::Sample& sample, int64_t first, std::vector<int64_t>& places) const {
  const int64_t outputs = width();
  for (const unit::Sequence& sequence : sample) {
    const int64_t values = sequence.trained_tokens() * outputs;
    for (int64_t i = 0; i < values; ++i) places.push_back(first + i % outputs);
    first += outputs;
  }
}

double TokenCrossEntropy::count(const unit::Sample& sample) const {
  int64_t tokens = 0;
  for (const unit::Sequence& sequence : sample) tokens += sequence.trained_tokens();
  return static_cast<double>(tokens);
}

double TokenCrossEntropy::loss(const Scored& scored, std::span<double> slopes) const {
  std::ranges::fill(slopes, -1.0);
  double sum = 0;
  for (const double log_prob : scored.scores) sum -= log_prob;
  return sum;
}

double log_sum_exp(std::span<const double> logits) {
  const double largest = std::ranges::max(logits);
  double sum = 0;
  for (const double logit : logits) sum += std::exp(logit - largest);
  return largest + std::log(sum);
}

std::unique_ptr<Objective> make_objective(const ObjectiveOptions& options, int64_t head_outputs) {
  if (options.is_preference()) return std::make_unique<Preference>(options);
  if (options.name == Loss::kKto) return std::make_unique<Kto>(options);
  if (options.name == Loss::kGrpo) return std::make_unique<Grpo>(options);
  if (options.is_multi_label) return std::make_unique<MultiLabel>(head_outputs, options.label_smoothing);
  if (options.name == Loss::kClassification)
    return std::make_unique<Classification>(head_outputs, options.label_smoothing);
  if (options.name == Loss::kRegression) return std::make_unique<Regression>(options, head_outputs);
  if (options.average == ObjectiveOptions::Average::kSample) return std::make_unique<SampleCrossEntropy>();
  return std::make_unique<TokenCrossEntropy>();
}

}  // namespace shardtune::objective
