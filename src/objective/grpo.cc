#include "objective/grpo.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace shardtune::objective {

struct Grpo::Token {
  double loss = 0;
  double slope = 0;  // Of the sum over the completion's tokens, by this one's log-probability.
  double kl = 0;
  bool is_clipped = false;
};

double Grpo::count(const unit::Sample& sample) const {
  if (options_.loss_type == ObjectiveOptions::LossType::kGrpo) return 1;
  const bool is_dapo = options_.loss_type == ObjectiveOptions::LossType::kDapo;
  return static_cast<double>(is_dapo ? sample[0].trained_tokens() : options_.max_tokens);
}

void Grpo::place_values(const unit::Sample& sample, int64_t first, std::vector<int64_t>& places) const {
  const int64_t tokens = score_count(sample);
  for (int64_t i = 0; i < tokens; ++i) places.push_back(first + i);
}

bool Grpo::is_idle(const unit::Sample& sample) const {
  return sample[0].trained_tokens() == 0 || (sample[0].advantage == 0 && !needs_reference());
}

std::vector<Grpo::Token> Grpo::tokens_of(const Scored& scored) const {
  const unit::Sequence& completion = scored.sample[0];
  std::vector<double> log_ratios(scored.scores.size());
  for (size_t i = 0; i < completion.sampled_log_probs.size(); ++i)
    log_ratios[i] = scored.scores[i] - completion.sampled_log_probs[i];
  const double mean =
      std::accumulate(log_ratios.begin(), log_ratios.end(), 0.0) / static_cast<double>(log_ratios.size());
  const double advantage = completion.advantage;
  const double beta = options_.resolved_beta();
  const double highest = 1 + options_.epsilon_high.value_or(options_.epsilon);

  std::vector<Token> tokens(log_ratios.size());
  for (size_t i = 0; i < tokens.size(); ++i) {
    Token& token = tokens[i];
    // A token moves the sequence's log-ratio by 1/n, and that is in n terms, so either ratio has the same slope.
    const double ratio = std::exp(options_.ratio == ObjectiveOptions::Ratio::kSequence ? mean : log_ratios[i]);
    const double clipped = std::clamp(ratio, 1 - options_.epsilon, highest);
    token.is_clipped = clipped * advantage < ratio * advantage;
    token.loss = -advantage * (token.is_clipped ? clipped : ratio);
    token.slope = token.is_clipped ? 0 : token.loss;
    if (beta == 0) continue;
    const double gap = scored.references[i] - scored.scores[i];
    const double own_ratio = std::exp(log_ratios[i]);
    token.kl = (std::expm1(gap) - gap) * own_ratio;
    token.loss += beta * token.kl;
    token.slope -= beta * gap * own_ratio;
  }
  return tokens;
}

double Grpo::loss(const Scored& scored, std::span<double> slopes) const {
  const bool averages = options_.loss_type == ObjectiveOptions::LossType::kGrpo;
  const double weight = averages ? 1 / static_cast<double>(slopes.size()) : 1;
  double sum = 0;
  for (size_t i = 0; const Token& token : tokens_of(scored)) {
    sum += weight * token.loss;
    slopes[i++] = weight * token.slope;
  }
  return sum;
}

Figures Grpo::figures(const Scored& scored) const {
  const double share = 1 / scored.step.first_tokens;
  Figures sum;
  for (const Token& token : tokens_of(scored)) sum += {share * token.kl, token.is_clipped ? share : 0};
  return sum;
}

Spread Spread::of(std::span<const std::optional<double>> values) {
  // Welford's form, in which values that are all alike are exactly their mean.
  Spread spread;
  double squares = 0;
  for (const std::optional<double>& value : values) {
    if (!value) continue;
    const double before = *value - spread.mean;
    spread.mean += before / static_cast<double>(++spread.count);
    squares += before * (*value - spread.mean);
  }
  if (spread.count > 1) spread.deviation = std::sqrt(squares / static_cast<double>(spread.count - 1));
  return spread;
}

std::vector<double> advantages(std::span<const std::optional<double>> rewards, const ObjectiveOptions& options) {
  using Scaling = ObjectiveOptions::Scaling;
  constexpr double kLeastDivisor = 1e-4;
  const Spread of_step = Spread::of(rewards);
  std::vector<double> result;
  for (size_t first = 0; first < rewards.size(); first += options.completions()) {
    const std::span group = rewards.subspan(first, options.completions());
    const Spread own = Spread::of(group);
    const double deviation = options.scale_rewards == Scaling::kBatch ? of_step.deviation : own.deviation;
    const double divisor = options.scale_rewards == Scaling::kNone ? 1 : deviation + kLeastDivisor;
    for (const std::optional<double>& reward : group)
      result.push_back((reward.value_or(own.mean) - own.mean) / divisor);
  }
  return result;
}

}  // namespace shardtune::objective
