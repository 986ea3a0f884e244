#pragma once

#include <array>
#include <span>

#include "model/architecture.h"
#include "model/linear.h"
#include "ops/memory.h"

namespace shardtune::model {

// What a layer's forward pass leaves for its backward pass, besides its input. The outputs of the norms and of SwiGLU
// are not kept: making them again is quicker than fetching them from memory.
struct SavedActivations {
  static SavedActivations allocate(ops::Arena& arena, const Architecture& model, int64_t tokens, ops::DType compute);
  SavedActivations rows(int64_t first, int64_t count) const;

  ops::Matrix query_key_value;  // After RoPE.
  ops::Matrix attended;
  ops::Matrix log_sum_exp;
  ops::Matrix middle;  // The residual stream between attention and MLP.
  ops::Matrix gate_up;
  std::array<ops::Matrix, kLinearGroups> low_rank;
};

// One micro-batch in one layer.
struct LayerCall {
  const LayerPlan& plan;
  const unit::UnitView& view;
  std::span<const ops::Segment> segments;
  ops::Matrix angles;  // For RoPE.
  ops::Matrix in;      // The residual stream, in fp32.
  SavedActivations saved;
  ops::Matrix cache;  // When generating: the layer's keys and values, to which this call adds its own.
};

// The arithmetic of a decoder layer, with the working memory that all layers share.
class Layer {
 public:
  Layer(const Architecture& model, ops::Kernels& kernels, ops::Arena& arena, int64_t tokens, ops::DType compute,
        bool training);

  // `out` may be `call.in`. Without it, only fills `call.saved`.
  void forward(const LayerCall& call, const ops::Matrix& out) const;

  // Turns `grad` from the gradient of the output into that of the input, or into rubbish unless `input_grad_wanted`.
  void backward(const LayerCall& call, const ops::Matrix& grad, ops::Write grad_write, bool input_grad_wanted) const;

 private:
  Linear linear(const LayerCall& call, LinearGroup group) const;
  ops::Attention attention(const LayerCall& call) const;
  ops::Matrix normed(const LayerCall& call, const ops::Matrix& stream, Slot norm) const;
  ops::Matrix activated(const LayerCall& call) const;
  ops::Matrix in_compute_type(const ops::Matrix& grad) const;
  void linear_backward(const LayerCall& call, LinearGroup group, const ops::Matrix& in, const ops::Matrix& grad_out,
                       const ops::Matrix& grad_in, ops::Write grad_write) const;

  const Config& config_;
  ops::Kernels& kernels_;
  ops::Matrix ones_;
  ops::Matrix normed_;
  ops::Matrix activated_;
  ops::Matrix grad_rounded_;
  ops::Matrix grad_normed_;
  ops::Matrix grad_narrow_;  // Of what SwiGLU or attention wrote,
  ops::Matrix grad_wide_;    // and of what they read.
  ops::Matrix grad_low_rank_;
};

// The backward pass of a norm whose weight's gradient, if it has one, is to be written as `grad_write` says.
void norm_backward(ops::Kernels& kernels, const ops::Matrix& in, const unit::ParameterView& norm, float eps,
                   const ops::Matrix& grad_out, const ops::Matrix& grad_in, ops::Write grad_write);

}  // namespace shardtune::model
