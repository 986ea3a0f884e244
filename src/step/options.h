#pragma once

#include <cstdint>

namespace shardtune::step {

enum class Schedule { kConstant, kLinear, kCosine };

// What replicas exchange: gradients in every step, or what several steps of their own did to the weights.
enum class Sync { kEveryStep, kLocalSgd, kDiLoCo };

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
  Sync sync = Sync::kEveryStep;
  int64_t sync_every = 32;
  double outer_lr = 0.7;  // Only DiLoCo has these two.
  double outer_momentum = 0.9;
};

}  // namespace shardtune::step
