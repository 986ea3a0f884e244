#pragma once

#include "model/blocks/linear.h"

namespace shardtune::model {

// Some experts of a stack, each on its own rows:  out = W x + bias_scale bias + scale B A dropout(x).
struct GroupedLinear {
  void forward(const ops::Matrix& in, const ops::Matrix& out) const;

  // Writes these experts' gradients as `grad_write` says, and overwrites `grad_in`.
  void backward(const ops::Matrix& in, const ops::Matrix& grad_out, const ops::Matrix& grad_in,
                ops::Write grad_write) const;

  bool has_bias() const { return whole.plan.projections.front().bias != kAbsent; }

  // Adds to `grad_scales` [rows, 1] in fp32.
  void add_gradient_of_bias_scales(const ops::Matrix& grad_out, const ops::Matrix& grad_scales) const;

  Linear whole;  // The unit's part of the stack. Its `low_rank` is scratch memory.
  ops::RowGroups groups;
  int64_t first_expert = 0;  // In the unit.
  ops::Matrix noise_keys;    // Of each row's token, if there is dropout.
  ops::Matrix bias_scales;   // [rows, 1] in the compute type.
};

}  // namespace shardtune::model
