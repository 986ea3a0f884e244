#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/file.h"
#include "base/json_fwd.h"

// What a run's curves say of it.
namespace shardtune::comparison {

struct Point {
  int64_t step = 0;
  double value = 0;
};
using Curve = std::vector<Point>;

enum class Trend : uint8_t { kTooShort, kFlat, kStillLearning, kLevelledOff, kOverfitting, kWorsening };

struct Reading {
  Trend trend = Trend::kTooShort;
  std::optional<int64_t> best_step;  // On held-out rows, if the trend is that of their curve.
};

// Lower is better in both curves. A change counts only if it stands out from the curve's own noise.
Reading read_curves(const Curve& training, const Curve& held_out);

// The report's `curves`, from the logs in a run's folder. `result_step` is that of the weights that are scored.
Json describe_curves(const fs::path& folder, bool has_rewards, int64_t result_step);

}  // namespace shardtune::comparison
