#include "comparison/statistics.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

namespace shardtune::comparison {
namespace {

constexpr double kErrorRate = 0.05;
// With fewer, even a change for the better on every row happens by chance more often than that.
constexpr int64_t kFewestTestedRows = 6;
// Of the base's mean. Saving in 16 bits can move a score so far, however many rows agree.
constexpr double kSmallestChange = 1e-3;

// P(|T| >= |t|), by the finite series that Student's distribution has for whole degrees of freedom.
double student_tail(double t, int64_t freedom) {
  const double angle = std::atan(std::abs(t) / std::sqrt(static_cast<double>(freedom)));
  const double cosine = std::cos(angle);
  const bool is_odd = freedom % 2 == 1;
  double sum = 0;
  double term = is_odd ? cosine : 1;
  for (int64_t power = is_odd ? 1 : 0; power < freedom - 1; power += 2) {
    sum += term;
    term *= cosine * cosine * static_cast<double>(power + 1) / static_cast<double>(power + 2);
  }
  const double inside = is_odd ? 2 / std::numbers::pi * (angle + std::sin(angle) * sum) : std::sin(angle) * sum;
  return std::clamp(1 - inside, 0.0, 1.0);
}

// The chance that fair coins fall at least so unevenly.
double sign_tail(int64_t heads, int64_t tails) {
  const auto tosses = static_cast<double>(heads + tails);
  double log_chance = -tosses * std::numbers::ln2;
  double sum = 0;
  for (int64_t k = 0; k <= std::min(heads, tails); ++k) {
    sum += std::exp(log_chance);
    log_chance += std::log((tosses - static_cast<double>(k)) / static_cast<double>(k + 1));
  }
  return std::min(2 * sum, 1.0);
}

}  // namespace

int change_between(double base, double tuned) {
  const double rounding = 1e-5 * std::max(std::abs(base), std::abs(tuned));
  return tuned - base > rounding ? 1 : base - tuned > rounding ? -1 : 0;
}

PairedTest PairedTest::of(std::span<const double> base, std::span<const double> tuned) {
  PairedTest test;
  std::vector<double> changes;
  bool is_yes_or_no = true;
  for (size_t i = 0; i < std::min(base.size(), tuned.size()); ++i) {
    if (!std::isfinite(base[i]) || !std::isfinite(tuned[i])) continue;
    changes.push_back(tuned[i] - base[i]);
    test.base_mean += base[i];
    test.tuned_mean += tuned[i];
    test.higher += change_between(base[i], tuned[i]) > 0 ? 1 : 0;
    test.lower += change_between(base[i], tuned[i]) < 0 ? 1 : 0;
    is_yes_or_no = is_yes_or_no && (base[i] == 0 || base[i] == 1) && (tuned[i] == 0 || tuned[i] == 1);
  }
  test.rows = std::ssize(changes);
  if (changes.empty()) return test;
  const auto rows = static_cast<double>(test.rows);
  test.base_mean /= rows;
  test.tuned_mean /= rows;

  const double mean = test.tuned_mean - test.base_mean;
  double squares = 0;
  for (const double change : changes) squares += (change - mean) * (change - mean);
  // Changes that are all alike say nothing of their spread.
  const bool has_spread = squares > 1e-12 * mean * mean && test.higher + test.lower > 0;
  test.p_value = is_yes_or_no || !has_spread
                     ? sign_tail(test.higher, test.lower)
                     : student_tail(mean / std::sqrt(squares / (rows - 1) / rows), test.rows - 1);
  return test;
}

int PairedTest::direction(int64_t tests) const {
  const double change = tuned_mean - base_mean;
  const bool is_clear = rows >= kFewestTestedRows && p_value * static_cast<double>(tests) < kErrorRate &&
                        std::abs(change) > kSmallestChange * std::abs(base_mean);
  return !is_clear ? 0 : change > 0 ? 1 : -1;
}

}  // namespace shardtune::comparison
