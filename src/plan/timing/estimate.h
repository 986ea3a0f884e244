#pragma once

#include <functional>
#include <optional>
#include <string>

#include "base/json_fwd.h"
#include "plan/planner.h"
#include "plan/timing/trials.h"

namespace shardtune::timing {

// A file of speeds to take in place of this machine's, or `none` for no estimate.
inline constexpr const char* kSpeedsVariable = "SHARDTUNE_SPEEDS";

// Of a run from its first step, in seconds.
struct Parts {
  double total() const { return start + steps + sampling + validation + checkpoints + result; }

  double start = 0;
  double steps = 0;
  double sampling = 0;
  double validation = 0;
  double checkpoints = 0;
  double result = 0;
};

struct Estimate {
  // Throws RunError if there are none to be had.
  using SpeedSource = std::function<Speeds(const Setup&)>;

  // `forecast` is from `predict`. `speeds` is called only if they would tell something.
  static Estimate of(const planning::Forecast& forecast, const SpeedSource& speeds);

  // With this machine's speeds, which it measures unless that `version` of the program has them in its cache.
  static Estimate on_this_machine(const planning::Forecast& forecast, std::string_view version);

  std::string as_text() const;
  void add_to(Json& plan) const;

  std::optional<int64_t> steps;
  int64_t batch = 0;
  std::optional<double> mean_tokens;  // With these three, another model can be timed from its config alone.
  std::optional<Parts> seconds;
  std::optional<double> seconds_per_million_tokens;  // Of the steps alone. It needs no data.
  bool is_upper_bound = false;
  std::string why_unknown;  // If there are no `seconds`.
};

// No more exact than an estimate is: "40 seconds", "12 minutes", "3.5 hours", "2 days".
std::string rough_duration(double seconds);

}  // namespace shardtune::timing
