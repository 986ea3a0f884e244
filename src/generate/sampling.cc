#include "generate/sampling.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <set>
#include <vector>

#include "base/error.h"
#include "base/random.h"

namespace shardtune::generate {
namespace {

void penalise_repeats(std::span<float> logits, std::span<const int32_t> text, double penalty) {
  constexpr double kLargest = std::numeric_limits<float>::max();
  for (const int32_t id : std::set(text.begin(), text.end())) {
    const double logit = logits[id];
    logits[id] = static_cast<float>(std::clamp(logit < 0 ? logit * penalty : logit / penalty, -kLargest, kLargest));
  }
}

// Tokens that tie with the last one stay too.
void keep_top_k(std::span<const float> logits, int64_t count, std::span<double> weights) {
  std::vector<float> sorted(logits.begin(), logits.end());
  std::ranges::nth_element(sorted, sorted.begin() + (count - 1), std::greater());
  for (size_t id = 0; id < logits.size(); ++id) {
    if (logits[id] < sorted[count - 1]) weights[id] = 0;
  }
}

// Keeps the fewest of the likeliest tokens that hold `share` of the weight, and at least one.
void keep_top_p(double share, std::span<double> weights) {
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  // Tokens below this cannot be needed even all together, which spares sorting most of a vocabulary.
  const double negligible = (1 - share) * total / static_cast<double>(weights.size());
  std::vector<std::pair<double, size_t>> candidates;
  for (size_t id = 0; id < weights.size(); ++id) {
    if (weights[id] >= std::min(negligible, 1.0)) candidates.emplace_back(weights[id], id);
  }
  std::ranges::sort(candidates, std::greater());
  std::ranges::fill(weights, 0.0);
  double kept = 0;
  for (const auto& [weight, id] : candidates) {
    weights[id] = weight;
    kept += weight;
    if (kept >= share * total) return;
  }
}

}  // namespace

int32_t choose_token(std::span<float> logits, std::span<const int32_t> text, const Sampling& sampling, uint64_t draw) {
  if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) {
    throw RunError("the model's output is not finite; check its weights for NaN or infinity");
  }
  if (sampling.repetition_penalty != 1) penalise_repeats(logits, text, sampling.repetition_penalty);
  const auto likeliest = std::ranges::max_element(logits);
  if (sampling.temperature == 0) return static_cast<int32_t>(likeliest - logits.begin());

  std::vector<double> weights(logits.size());
  std::ranges::transform(logits, weights.begin(),
                         [&](double logit) { return std::exp((logit - *likeliest) / sampling.temperature); });
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(logits)) keep_top_k(logits, sampling.top_k, weights);
  if (sampling.top_p < 1) keep_top_p(sampling.top_p, weights);

  std::partial_sum(weights.begin(), weights.end(), weights.begin());
  const uint64_t bits = RandomStream(sampling.seed).at("sampling").bits(draw);
  const double point = static_cast<double>(bits >> 12) * 0x1p-52 * weights.back();
  return static_cast<int32_t>(std::ranges::upper_bound(weights, point) - weights.begin());
}

}  // namespace shardtune::generate
