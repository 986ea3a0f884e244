#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace shardtune::optim {

enum class Optimizer { kAdamW, kAdam, kAdamW8Bit, kSgd, kMuon };

// How Muon scales the rate for a matrix's shape: torch.optim.Muon's `adjust_lr_fn`.
enum class RateAdjustment { kMatchRmsAdamW, kOriginal, kSpectralUnclamped };

enum class Schedule { kConstant, kLinear, kCosine };

// What replicas exchange: gradients in every step, or what several steps of their own did to the weights.
enum class Sync { kEveryStep, kLocalSgd, kDiLoCo };

// The recipe's `optimizer` section, and `train.clip`.
struct OptimizerOptions {
  double peak_rate() const { return lr.value_or(0); }
  double momentum_factor() const { return momentum.value_or(name == Optimizer::kMuon ? 0.95 : 0.9); }
  bool is_nesterov() const { return nesterov.value_or(name == Optimizer::kMuon); }

  Optimizer name = Optimizer::kAdamW;
  std::optional<double> lr;         // Empty for `auto`, which plan/ resolves.
  std::optional<double> second_lr;  // For the tensors that `second_lr_for` names.
  std::vector<std::string> second_lr_for;
  std::optional<double> momentum;  // Only SGD and Muon have these two. Empty for `auto`.
  std::optional<bool> nesterov;
  RateAdjustment adjust_lr = RateAdjustment::kMatchRmsAdamW;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  Schedule schedule = Schedule::kCosine;
  int64_t warmup_steps = 0;
  double warmup_epochs = 0;  // plan/ turns it into `warmup_steps`.
  double warmup_ratio = 0;   // Of the run's steps, if `warmup_steps` is 0.
  double min_lr_ratio = 0;
  double clip = 1;  // 0 is off.
  Sync sync = Sync::kEveryStep;
  int64_t sync_every = 32;
  double outer_lr = 0.7;  // Only DiLoCo has these two.
  double outer_momentum = 0.9;
};

}  // namespace shardtune::optim
