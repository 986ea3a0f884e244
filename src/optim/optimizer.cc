#include "optim/optimizer.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "optim/muon.h"

namespace shardtune::optim {
namespace {

// By squaring: unlike std::pow, it gives the same bits with every maths library.
double power(double base, int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) {
    if (exponent % 2 == 1) result *= base;
  }
  return result;
}

ops::AdamWStep adam_step(const OptimizerOptions& options, int64_t step, double rate, float grad_scale) {
  const bool decoupled = options.name != Optimizer::kAdam;
  return {
      .grad_scale = grad_scale,
      .decay = static_cast<float>(decoupled ? 1 - rate * options.weight_decay : 1),
      .one_minus_beta1 = static_cast<float>(1 - options.beta1),
      .beta2 = static_cast<float>(options.beta2),
      .one_minus_beta2 = static_cast<float>(1 - options.beta2),
      .step_size = static_cast<float>(rate / (1 - power(options.beta1, step))),
      .root_correction = static_cast<float>(1 / std::sqrt(1 - power(options.beta2, step))),
      // A weight that has had no gradient yet would otherwise get 0 / 0.
      .eps = std::max(static_cast<float>(options.eps), std::numeric_limits<float>::min()),
      .l2 = static_cast<float>(decoupled ? 0 : options.weight_decay),
  };
}

}  // namespace

std::vector<shard::StateVector> optimizer_state(const OptimizerOptions& options) {
  std::vector<shard::StateVector> state;
  if (options.name == Optimizer::kAdamW8Bit) {
    state = {{"exp_avg", ops::Code::kSigned8}, {"exp_avg_sq", ops::Code::kUnsigned8}};
  } else if (options.name == Optimizer::kMuon) {
    state = {{.name = "exp_avg", .only_for_matrices = false}, {.name = "exp_avg_sq", .only_for_matrices = false}};
    if (options.momentum_factor() > 0) state.push_back({.name = "momentum_buffer", .only_for_matrices = true});
  } else if (options.name != Optimizer::kSgd) {
    state = {{"exp_avg"}, {"exp_avg_sq"}};
  } else if (options.momentum_factor() > 0) {
    state = {{"momentum_buffer"}};
  }
  if (options.sync != Sync::kEveryStep) state.push_back({"synced_weight"});
  if (options.sync == Sync::kDiLoCo) state.push_back({"outer_momentum"});
  return state;
}

void apply_optimizer(const OptimizerOptions& options, int64_t step, double rate, double grad_norm,
                     ops::Kernels& kernels, shard::ShardedStore& store) {
  const auto grad_scale = static_cast<float>(options.clip > 0 ? std::min(1.0, options.clip / (grad_norm + 1e-6)) : 1);
  if (options.name == Optimizer::kMuon) orthogonalise_gradients(options, grad_scale, kernels, store);
  store.update([&](const shard::OwnedTile& tile) {
    const double peak = options.peak_rate();
    const double own_rate = tile.layout.second_rate ? rate / peak * options.second_lr.value_or(peak) : rate;
    if (tile.layout.whole_matrices) {
      // What is left of Muon is plain SGD, in which an L2 penalty is the same as decoupled decay.
      return kernels.sgd({tile.state[0], tile.grad, {}, tile.rounded},
                         {.l2 = static_cast<float>(options.weight_decay), .rate = static_cast<float>(own_rate)});
    }
    if (options.name != Optimizer::kSgd) {
      return kernels.adamw({tile.state[0], tile.grad, tile.state[1], tile.state[2], tile.rounded},
                           adam_step(options, step, own_rate, grad_scale));
    }
    const double momentum = options.momentum_factor();
    kernels.sgd({tile.state[0], tile.grad, momentum > 0 ? tile.state[1] : ops::Matrix(), tile.rounded},
                {grad_scale, static_cast<float>(options.weight_decay), static_cast<float>(momentum),
                 options.is_nesterov(), static_cast<float>(own_rate)});
  });
}

}  // namespace shardtune::optim
