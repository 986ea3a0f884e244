#pragma once

#include <vector>

#include "model/architecture.h"
#include "ops/kernels.h"
#include "unit/unit.h"

namespace shardtune::model {

// A group of linear modules with their adapters, during a visit to its layer. For each module,
//   low_rank = in A'    and    out = in W' + bias + scale low_rank B'.
struct Linear {
  // Without `out`, computes only `low_rank` [tokens, plan.ranks], which backward needs.
  void forward(const ops::Matrix& in, const ops::Matrix& low_rank, const ops::Matrix& out, ops::Write write) const;

  // Writes the parameters' gradients as `grad_write` says, and overwrites `grad_in` if it is wanted. `in` is read
  // only if the plan is trained. `grad_low_rank` is working memory of `low_rank`'s shape.
  void backward(const ops::Matrix& in, const ops::Matrix& low_rank, const ops::Matrix& grad_out,
                const ops::Matrix& grad_low_rank, const ops::Matrix& grad_in, ops::Write grad_write) const;

  ops::Kernels& kernels;
  const LinearPlan& plan;
  const unit::UnitView& view;
  ops::Matrix ones;  // [tokens, 1]. Adding a bias to every row is a product with it, and so is summing the rows.
  bool int8;         // For the products with W.
  std::vector<ops::ThinProduct>& additions;  // Working memory.
};

}  // namespace shardtune::model
