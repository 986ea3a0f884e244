#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>

#include "optim/options.h"

namespace shardtune::optim {

// A ratio is rounded up, as by transformers' Trainer.
inline int64_t warmup_length(const OptimizerOptions& options, int64_t total_steps) {
  if (options.warmup_steps > 0) return options.warmup_steps;
  return static_cast<int64_t>(std::ceil(static_cast<double>(total_steps) * options.warmup_ratio));
}

// The rate of `step`, counted from 1: that of transformers' get_*_schedule_with_warmup at index step - 1.
inline double learning_rate(const OptimizerOptions& options, int64_t step, int64_t total_steps) {
  const double peak = options.peak_rate();
  const int64_t index = step - 1;
  const int64_t warmup = warmup_length(options, total_steps);
  if (index < warmup) return peak * (static_cast<double>(index) / static_cast<double>(warmup));
  const double progress =
      static_cast<double>(index - warmup) / static_cast<double>(std::max<int64_t>(total_steps - warmup, 1));
  switch (options.schedule) {
    case Schedule::kLinear:
      return peak * std::max(1 - progress, options.min_lr_ratio);
    case Schedule::kCosine:
      return peak * std::max(0.5 * (1 + std::cos(std::numbers::pi * progress)), options.min_lr_ratio);
    case Schedule::kConstant:
      break;
  }
  return peak;
}

}  // namespace shardtune::optim
