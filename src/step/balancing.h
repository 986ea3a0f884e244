#pragma once

#include <cstdint>
#include <span>
#include <vector>

// The experts' balancing loss, as transformers has it. With n the tokens of a whole step times the routers, and for
// each of the E experts c how often it was chosen and s the sum of its shares of the scores, it is
//   E * the sum over the experts of (c / n) (s / n).
// Only s has a gradient, but that needs the c of the whole step, which a forward pass over it measures first.
namespace shardtune::step {

struct Balance {
  // `counts` is [routers, experts].
  static Balance of(std::span<const double> counts, std::span<const double> shares, int64_t tokens);

  double loss = 0;
  std::vector<double> slopes;  // By each s.
};

// How evenly a step used the experts. Both are means over the routers.
struct LoadSummary {
  static LoadSummary of(std::span<const double> counts, size_t experts);

  double busiest = 0;  // The most tokens that an expert got, over the mean.
  double idle = 0;     // The share of the experts that got none.
};

}  // namespace shardtune::step
