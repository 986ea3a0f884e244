#pragma once

#include <span>
#include <vector>

#include "ops/kernels.h"

namespace shardtune::step {

// A weighted sum of values that a device has yet to compute, so that nothing waits for them until it is read.
class LateSum {
 public:
  explicit LateSum(ops::Kernels& kernels) : kernels_(kernels) {}

  void clear() { used_ = 0; }

  // `values` is fp32, with one for each weight.
  void add(const ops::Matrix& values, std::span<const float> weights);

  // Waits for the device, if anything was added.
  double value() const;

 private:
  struct Terms {
    ops::Allocation values;  // Pinned.
    size_t room = 0;
    std::vector<float> weights;
  };

  ops::Kernels& kernels_;
  std::vector<Terms> terms_;
  size_t used_ = 0;
};

}  // namespace shardtune::step
