#pragma once

#include <array>
#include <span>

#include "ops/kernels.h"
#include "optim/options.h"

namespace shardtune::optim {

// What one step does to each weight, as the kernels' constants. It is plain data, so another process that is given it
// and the gradient gets the same bits. Muon's hidden matrices need more (muon.h).
struct Update {
  // `step` counts from 1, and `rate` is `options.lr` as the schedule has it there.
  static Update of(const OptimizerOptions& options, int64_t step, double rate, double grad_norm);

  // What clipping multiplies the gradient by.
  float grad_scale() const { return adam[0].grad_scale; }

  // `state` has the master weights and then the optimizer's vectors, in fp32. `rounded` may be absent.
  void apply(ops::Kernels& kernels, bool second_rate, const ops::Matrix& grad, std::span<const ops::Matrix> state,
             const ops::Matrix& rounded = {}) const;

  bool is_sgd = false;
  bool has_velocity = false;
  std::array<ops::AdamWStep, 2> adam;  // At the first rate and the second, like the next.
  std::array<ops::SgdStep, 2> sgd;
};

}  // namespace shardtune::optim
