#include "optim/update.h"

#include <algorithm>
#include <cmath>
#include <limits>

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

Update Update::of(const OptimizerOptions& options, int64_t step, double rate, double grad_norm) {
  const auto scale = static_cast<float>(options.clip > 0 ? std::min(1.0, options.clip / (grad_norm + 1e-6)) : 1);
  const double peak = options.peak_rate();
  const std::array rates = {rate, peak > 0 ? rate / peak * options.second_lr.value_or(peak) : 0};
  Update update{.is_sgd = options.name == Optimizer::kSgd, .has_velocity = options.momentum_factor() > 0};
  for (size_t i = 0; i < rates.size(); ++i) {
    update.adam[i] = adam_step(options, step, rates[i], scale);
    update.sgd[i] = {scale, static_cast<float>(options.weight_decay), static_cast<float>(options.momentum_factor()),
                     options.is_nesterov(), static_cast<float>(rates[i])};
  }
  return update;
}

void Update::apply(ops::Kernels& kernels, bool second_rate, const ops::Matrix& grad, std::span<const ops::Matrix> state,
                   const ops::Matrix& rounded) const {
  const size_t rate = second_rate ? 1 : 0;
  if (is_sgd) return kernels.sgd({state[0], grad, has_velocity ? state[1] : ops::Matrix(), rounded}, sgd[rate]);
  kernels.adamw({state[0], grad, state[1], state[2], rounded}, adam[rate]);
}

}  // namespace shardtune::optim
