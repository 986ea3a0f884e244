#pragma once

#include <vector>

#include "model/architecture.h"
#include "model/blocks/dora.h"
#include "ops/kernels.h"
#include "unit/unit.h"

namespace shardtune::model {

// The working memory that all of a model's linear groups share, for a micro-batch of `tokens`.
struct LinearMemory {
  LinearMemory(const Architecture& model, ops::Kernels& kernels, ops::Arena& arena, int64_t tokens, ops::DType compute,
               bool training);

  ops::Matrix ones;  // [tokens, 1]. Adding a bias to every row is a matmul with it, and so is summing the rows.
  ops::Matrix grad_low_rank;
  ops::Matrix dropped;      // A module's input after dropout, or its gradient.
  ops::Matrix grad_scaled;  // DoRA: the output's gradient times the gains,
  ops::Matrix grad_gains;   // and the gains' own.
  mutable std::vector<ops::ThinMatmul> additions;
  mutable std::vector<uint32_t> sites;
};

// A group of linear modules with their adapters, during a visit to its layer. With x' the input x after a module's
// own dropout, low_rank = A x' and
//   LoRA:  out = W x + bias + scale B low_rank
//   DoRA:  out = the same + (gains - 1) unscaled,  where  unscaled = W x' + scale B low_rank.
// Without dropout that is gains * unscaled + bias, which takes one matmul with W and not two.
struct Linear {
  // From `in` [tokens, inputs] in the compute type to `out` [tokens, outputs], in that type or fp32. Without `out`,
  // computes only `low_rank` and `unscaled`, which backward needs.
  void forward(const ops::Matrix& in, const ops::Matrix& out, ops::Write write) const;

  // Writes the parameters' gradients as `grad_write` says, and `grad_in`, if it is wanted, as `in_write` says. `in`
  // is read only if the plan is trained.
  void backward(const ops::Matrix& in, const ops::Matrix& grad_out, const ops::Matrix& grad_in, ops::Write grad_write,
                ops::Write in_write = ops::Write::kOverwrite) const;

  void zero_gradients() const;
  bool has_adapter() const { return plan.ranks > 0; }

  ops::Kernels& kernels;
  const LinearPlan& plan;
  const unit::UnitView& view;
  const LinearMemory& memory;
  bool int8;               // For the matmuls with W.
  bool adapters;           // Otherwise `forward` leaves them out.
  ops::Matrix noise_keys;  // Without them there is no dropout.
  DoraScales dora;         // Of the group's outputs.
  ops::Matrix low_rank;    // [tokens, plan.ranks]
  ops::Matrix unscaled;    // [tokens, plan.outputs], under DoRA.
  bool is_decoding = false;
};

}  // namespace shardtune::model
