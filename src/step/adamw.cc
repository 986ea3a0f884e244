#include "step/adamw.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace shardtune::step {
namespace {

// By squaring: unlike std::pow, it gives the same bits with every maths library.
double power(double base, int64_t exponent) {
  double result = 1;
  for (; exponent > 0; exponent /= 2, base *= base) {
    if (exponent % 2 == 1) result *= base;
  }
  return result;
}

}  // namespace

void apply_adamw(const OptimizerOptions& options, int64_t step, double rate, double grad_norm, ops::Kernels& kernels,
                 shard::ShardedStore& store) {
  const ops::AdamWStep constants{
      .grad_scale = static_cast<float>(options.clip > 0 ? std::min(1.0, options.clip / (grad_norm + 1e-6)) : 1),
      .decay = static_cast<float>(1 - rate * options.weight_decay),
      .one_minus_beta1 = static_cast<float>(1 - options.beta1),
      .beta2 = static_cast<float>(options.beta2),
      .one_minus_beta2 = static_cast<float>(1 - options.beta2),
      .step_size = static_cast<float>(rate / (1 - power(options.beta1, step))),
      .root_correction = static_cast<float>(1 / std::sqrt(1 - power(options.beta2, step))),
      // A weight that has had no gradient yet would otherwise get 0 / 0.
      .eps = std::max(static_cast<float>(options.eps), std::numeric_limits<float>::min()),
  };
  store.update([&](const shard::OwnedTile& tile) {
    kernels.adamw({tile.state[0], tile.grad, tile.state[1], tile.state[2], tile.rounded}, constants);
  });
}

}  // namespace shardtune::step
