#pragma once

#include "model/block_call.h"

namespace shardtune::model {

// Multiplies the residual stream by a number that is stored with the weights, and never trained.
class StreamScale final : public Block {
 public:
  explicit StreamScale(Name name)
      : scale_(declare_weight(Module::vector(std::move(name), 1, 1, Module::Holder::kBuffer))) {}

  void forward(const BlockCall& call, const ops::Matrix& out) const override {
    if (out) call.kernels().scale_rows(call.in, for_every_row(call), out);
  }

  void backward(const BlockCall& call, const StreamGradients& grads) const override {
    call.kernels().scale_rows(grads.out, for_every_row(call), grads.in);
  }

 private:
  ops::Matrix for_every_row(const BlockCall& call) const {
    ops::Matrix scales = call.weight(scale_).weight;
    scales.rows = call.tokens;
    scales.stride = 0;
    return scales;
  }

  WeightId scale_;
};

}  // namespace shardtune::model
