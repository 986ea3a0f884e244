#include "step/balancing.h"

#include <algorithm>
#include <numeric>

namespace shardtune::step {

Balance Balance::of(std::span<const double> counts, std::span<const double> shares, int64_t tokens) {
  const double rows =
      static_cast<double>(tokens) * static_cast<double>(counts.size()) / static_cast<double>(shares.size());
  Balance balance{.slopes = std::vector<double>(shares.size())};
  if (rows == 0) return balance;
  for (size_t i = 0; i < counts.size(); ++i) balance.slopes[i % shares.size()] += counts[i];
  for (double& slope : balance.slopes) slope *= static_cast<double>(shares.size()) / (rows * rows);
  balance.loss = std::inner_product(shares.begin(), shares.end(), balance.slopes.begin(), 0.0);
  return balance;
}

LoadSummary LoadSummary::of(std::span<const double> counts, size_t experts) {
  LoadSummary sum;
  const double part = static_cast<double>(experts) / static_cast<double>(counts.size());
  for (size_t first = 0; first < counts.size(); first += experts) {
    const std::span<const double> own = counts.subspan(first, experts);
    const double mean = std::accumulate(own.begin(), own.end(), 0.0) / static_cast<double>(experts);
    sum.busiest += mean > 0 ? part * std::ranges::max(own) / mean : 0;
    sum.idle += part * static_cast<double>(std::ranges::count(own, 0)) / static_cast<double>(experts);
  }
  return sum;
}

}  // namespace shardtune::step
