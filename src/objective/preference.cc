#include "objective/preference.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace shardtune::objective {
namespace {

// -log sigmoid(x), without overflow.
double surprise(double x) { return std::max(-x, 0.0) + std::log1p(std::exp(-std::abs(x))); }

struct Point {
  double value;
  double slope;
};

Point loss_of_margin(const ObjectiveOptions& options, double margin) {
  const double beta = options.resolved_beta();
  // In this order a margin that is NaN gives a loss that is too.
  if (options.name == Loss::kHinge) return margin >= 1 ? Point{0, 0} : Point{1 - margin, -1};
  if (options.name == Loss::kIpo) {
    const double miss = (margin - 0.5) / beta;
    return {miss * miss, 2 * miss / beta};
  }
  if (options.name == Loss::kOrpo) return {beta * surprise(margin), -beta * std::exp(-surprise(-margin))};
  if (options.name == Loss::kSimPo) margin -= options.gamma;
  const double wrong = options.label_smoothing;
  return {(1 - wrong) * surprise(margin) + wrong * surprise(-margin), wrong - std::exp(-surprise(-margin))};
}

// log(p / (1 - p)) and its slope by log p. fp32 rounds a sure answer's p to 1, whose odds would be infinite.
Point log_odds(double log_prob) {
  constexpr double kLeastDoubt = 1e-7;
  const double doubt = std::max(-std::expm1(log_prob), kLeastDoubt);
  return {log_prob - std::log(doubt), 1 / doubt};
}

double tokens_of(const Scored& scored, size_t sequence) {
  return static_cast<double>(scored.sample[sequence].trained_tokens());
}

}  // namespace

unit::Sequence Preference::as_scored(const unit::Sample& sample, size_t sequence) const {
  unit::Sequence scored = sample[sequence];
  if (scores_prompt() && sequence == 0) scored.labels = scored.ids.first(scored.useful_length() + 1);
  return scored;
}

int64_t Preference::score_count(const unit::Sample& sample) const {
  return std::ssize(sample) + (scores_prompt() ? 1 : 0);
}

void Preference::place_values(const unit::Sample& sample, int64_t first, std::vector<int64_t>& places) const {
  if (!scores_prompt()) return Objective::place_values(sample, first, places);
  for (const int32_t label : sample[0].labels.subspan(1, sample[0].useful_length()))
    places.push_back(first + (label >= 0 ? 0 : std::ssize(sample)));
  for (int64_t i = 1; i < std::ssize(sample); ++i) places.insert(places.end(), sample[i].trained_tokens(), first + i);
}

double Preference::reward(const Scored& scored, size_t sequence) const {
  const double gain = scored.scores[sequence] - (needs_reference() ? scored.references[sequence] : 0);
  const bool averages = options_.name == Loss::kSimPo || options_.name == Loss::kOrpo;
  return beta() * gain / (averages ? tokens_of(scored, sequence) : 1);
}

double Preference::loss(const Scored& scored, std::span<double> slopes) const {
  expect(scored.sample.size() == 2, "a chosen and a rejected sequence");
  double margin = 0;
  std::array<double, 2> margin_slopes{};
  for (size_t i = 0; i < 2; ++i) {
    const double sign = i == 0 ? 1 : -1;
    const double per_token = 1 / tokens_of(scored, i);
    if (options_.name == Loss::kOrpo) {
      const Point odds = log_odds(scored.scores[i] * per_token);
      margin += sign * odds.value;
      margin_slopes[i] = sign * odds.slope * per_token;
      continue;
    }
    margin += sign * reward(scored, i) * (options_.name == Loss::kIpo ? per_token : 1);
    const bool averages = options_.name == Loss::kIpo || options_.name == Loss::kSimPo;
    margin_slopes[i] = sign * beta() * (averages ? per_token : 1);
  }
  const Point point = loss_of_margin(options_, margin);
  // The chosen answers' cross-entropy is a mean over the step's tokens, though the step divides by its samples.
  const double chosen_weight = options_.chosen_weight() / scored.step.mean_tokens();
  slopes[0] = point.slope * margin_slopes[0] - chosen_weight;
  slopes[1] = point.slope * margin_slopes[1];
  if (scores_prompt()) slopes[2] = -chosen_weight;
  return point.value - chosen_weight * (scored.scores[0] + (scores_prompt() ? scored.scores[2] : 0));
}

}  // namespace shardtune::objective
