#pragma once

#include <cstdint>

namespace shardtune::step {

enum class Schedule { kConstant, kLinear, kCosine };

// The recipe's `optimizer` section, and `train.clip`.
struct OptimizerOptions {
  double lr = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  Schedule schedule = Schedule::kCosine;
  int64_t warmup_steps = 0;
  double clip = 1;  // 0 is off.
};

}  // namespace shardtune::step
