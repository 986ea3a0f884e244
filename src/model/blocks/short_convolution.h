#pragma once

#include "model/blocks/mixer.h"

namespace shardtune::model {

// A torch.nn.Conv1d with a few taps for each channel.
Module convolution_module(Name name, int64_t channels, int64_t taps, bool has_bias);

// A causal, depthwise convolution inside each sample, as a part of any block.
class ConvolutionPart {
 public:
  ConvolutionPart() = default;
  ConvolutionPart(Block& block, const Module& module, bool silu);

  void forward(const BlockCall& call, const ops::Matrix& in, const ops::Matrix& out) const;

  // Leaves rubbish in `grad_out`.
  void backward(const BlockCall& call, const ops::Matrix& in, const ops::Matrix& grad_out,
                const ops::Matrix& grad_in) const;

  // For Cost::gpu_scratch_for_branches.
  int64_t unfolding_bytes(int64_t tokens) const;

 private:
  ops::Convolution kernel_call(const BlockCall& call, const ops::Matrix& in, const ops::Matrix& out) const;

  WeightId weight_;
  BufferId last_inputs_;
  int64_t channels_ = 0;
  bool silu_ = false;
};

// LFM2's mixer. With [B | C | x] from the first linear module, it is  out(C * convolution(B * x)).
class ShortConvolution final : public Mixer {
 public:
  ShortConvolution(const Residual& residual, const Module& in, const Module& convolution, const Module& out);

  Cost cost(int64_t tokens) const override;

 private:
  void mix(const BlockCall& call) const override;
  ops::Matrix mixed(const BlockCall& call) const override;
  void mix_backward(const BlockCall& call, const ops::Matrix& grad_mixed, const ops::Matrix& grad_in) const override;

  LinearId in_;
  ConvolutionPart convolution_;
  BufferId projected_;
  BufferId product_;  // B * x
  BufferId convolved_;
  BufferId gated_;  // In the backward pass, the product's gradient.
  BufferId grad_projected_;
};

}  // namespace shardtune::model
