#include "quorum/pace.h"

#include <algorithm>
#include <cmath>

namespace shardtune::quorum {
namespace {

// Of a step's time to what the best shares would give. The gap between the two keeps shares from swinging.
constexpr double kWorthAChange = 1.1;
constexpr double kAsGoodAsAny = 1.05;

// For one token a second, so that even the slowest replicas can be told apart.
constexpr double kWeightOfUnitSpeed = 1000;

int64_t as_weight(double value) { return std::max<int64_t>(std::llround(value), 1); }

// A replica whose speed is known.
struct Measured {
  double weight;
  double ranks;
  Speed speed;
};

// Whether one has too large a share even at its best, with all the others at their worst.
bool has_laggard(std::span<const Measured> replicas) {
  double weights = 0;
  double lows = 0;
  for (const Measured& one : replicas) {
    weights += one.weight;
    lows += one.speed.low;
  }
  return std::ranges::any_of(replicas, [&](const Measured& one) {
    return one.weight / weights > kWorthAChange * one.speed.high / (lows - one.speed.low + one.speed.high);
  });
}

bool speeds_follow_ranks(std::span<const Measured> replicas) {
  double ranks = 0;
  double medians = 0;
  for (const Measured& one : replicas) {
    ranks += one.ranks;
    medians += one.speed.median;
  }
  return std::ranges::all_of(
      replicas, [&](const Measured& one) { return one.ranks / ranks <= kAsGoodAsAny * one.speed.median / medians; });
}

}  // namespace

void Speedometer::add(int64_t tokens, double seconds, double step_seconds) {
  if (tokens == 0 || seconds <= 0) return;
  open_ = {open_.tokens + tokens, open_.seconds + seconds, open_.step_seconds + step_seconds};
  if (open_.step_seconds < kShortestReading) return;
  speeds_.push_back(static_cast<double>(open_.tokens) / open_.seconds);
  open_ = {};
  if (speeds_.size() > kReadings) speeds_.pop_front();
}

Speed Speedometer::speed() const {
  if (speeds_.size() < kReadings) return {};
  std::vector<double> sorted(speeds_.begin(), speeds_.end());
  std::ranges::sort(sorted);
  return {sorted[1], sorted[kReadings / 2], sorted[kReadings - 2]};
}

std::vector<int64_t> weights_of(std::span<const Pace> paces) {
  int64_t known_weight = 0;
  int64_t known_ranks = 0;
  for (const Pace& pace : paces) {
    known_weight += pace.weight;
    known_ranks += pace.weight > 0 ? pace.ranks : 0;
  }
  const int64_t of_a_rank = known_ranks == 0 ? 1 : std::max<int64_t>(known_weight / known_ranks, 1);
  std::vector<int64_t> weights;
  weights.reserve(paces.size());
  for (const Pace& pace : paces) weights.push_back(pace.weight > 0 ? pace.weight : pace.ranks * of_a_rank);
  return weights;
}

void rebalance(std::span<Pace> paces) {
  const std::vector<int64_t> weights = weights_of(paces);
  std::vector<Measured> measured;
  for (size_t i = 0; i < paces.size(); ++i) {
    if (paces[i].speed.median > 0)
      measured.push_back({static_cast<double>(weights[i]), static_cast<double>(paces[i].ranks), paces[i].speed});
  }
  if (measured.size() < 2) return;
  if (speeds_follow_ranks(measured)) {
    for (Pace& pace : paces) pace.weight = 0;
  } else if (has_laggard(measured)) {
    for (Pace& pace : paces)
      pace.weight = pace.speed.median > 0 ? as_weight(pace.speed.median * kWeightOfUnitSpeed) : 0;
  }
}

}  // namespace shardtune::quorum
