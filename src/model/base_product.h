#pragma once

#include "ops/kernels.h"

namespace shardtune::model {

// Multiplies activations by one of the base model's matrices, which may be done in 8 bits if they are frozen.
struct BaseProduct {
  void operator()(const ops::Matrix& in, const ops::Operand& weight, const ops::Matrix& out,
                  ops::Write write = ops::Write::kOverwrite) const {
    if (int8) return kernels.matmul_int8(in, weight, out, write);
    kernels.matmul(in, weight, out, write);
  }

  ops::Kernels& kernels;
  bool int8;
};

}  // namespace shardtune::model
