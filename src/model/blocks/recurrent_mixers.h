#pragma once

#include <limits>

#include "model/blocks/short_convolution.h"

// Gated DeltaNet and Mamba2. Both project, convolve, run ops::Recurrence, and end in a norm and a SiLU gate.
namespace shardtune::model {

struct RecurrentSettings {
  int64_t key_width() const { return key_heads * key_dim; }
  int64_t value_width() const { return value_heads * value_dim; }
  int64_t convolved_width() const { return 2 * key_width() + value_width(); }

  Residual residual;
  int64_t key_heads = 0;  // Mamba2's groups,
  int64_t key_dim = 0;    // and its state size.
  int64_t value_heads = 0;
  int64_t value_dim = 0;
  std::vector<Module> in;
  Module convolution;
  Module log_decay;
  Module rate_bias;
  std::optional<Module> skip;
  float lowest_rate = 0;
  float highest_rate = std::numeric_limits<float>::infinity();
  NormModule norm;
  Module out;
};

class RecurrentMixer : public Mixer {
 public:
  Cost cost(int64_t tokens) const final;

  // A token reads the state with its query and with its key, and adds to it. Within its chunk it attends, at about the
  // cost of one more of those.
  Mixing mixing() const final { return {.of_recurrence = 4 * settings_.key_dim * settings_.value_width()}; }

 protected:
  // The parts of the projections, or of their gradient.
  struct Projections {
    ops::Matrix unconvolved;
    ops::Matrix gate;
    ops::Matrix rate;
    ops::Matrix strength;
  };

  // The convolution's channels are [queries | keys | values], or else the reverse.
  RecurrentMixer(const RecurrentSettings& settings, Buffer::Type out_type, bool values_first);

  void scan(const BlockCall& call, const Projections& in) const;
  void scan_backward(const BlockCall& call, const Projections& in, const ops::Matrix& grad_out,
                     const Projections& grads) const;

  const RecurrentSettings& settings() const { return settings_; }

  LinearId in_;
  BufferId projected_;
  BufferId scanned_;  // [tokens, value width]
  BufferId grad_projected_;

 private:
  std::array<ops::Matrix, 3> query_key_value(const ops::Matrix& convolved) const;
  ops::Recurrence kernel_call(const BlockCall& call, const Projections& in) const;

  RecurrentSettings settings_;
  bool values_first_;
  ConvolutionPart convolution_;
  WeightId log_decay_;
  WeightId rate_bias_;
  WeightId skip_;
  BufferId convolved_;  // Not saved: it is wide, and quick to make again.
  BufferId grad_convolved_;
  BufferId state_;
};

// out(norm(recurrence) * SiLU(z)), with the norm over each head. The projections are [q | k | v | z | b | a], or
// `by_key_head` all of [q | k | v | z] for each key head in turn, and then likewise [b | a].
class GatedDeltaNet final : public RecurrentMixer {
 public:
  GatedDeltaNet(const RecurrentSettings& settings, bool by_key_head);

 private:
  void mix(const BlockCall& call) const override;
  ops::Matrix mixed(const BlockCall& call) const override;
  void mix_backward(const BlockCall& call, const ops::Matrix& grad_mixed, const ops::Matrix& grad_in) const override;

  Projections split(const ops::Matrix& all) const;
  void regroup(const BlockCall& call, const ops::Matrix& apart, bool backward) const;

  NormId norm_;
  BufferId by_key_head_;
  BufferId normed_;
  BufferId gated_;
  BufferId grad_normed_;
  BufferId grad_scanned_;
};

// out(gains * norm(recurrence * SiLU(z))), with the norm over each group. The projections are [z | x | B | C | dt].
class Mamba2 final : public RecurrentMixer {
 public:
  explicit Mamba2(const RecurrentSettings& settings);

 private:
  void mix(const BlockCall& call) const override;
  ops::Matrix mixed(const BlockCall& call) const override;
  void mix_backward(const BlockCall& call, const ops::Matrix& grad_mixed, const ops::Matrix& grad_in) const override;

  Projections split(const ops::Matrix& all) const;

  NormId norm_;
  WeightId gains_;
  BufferId gated_;   // These two are fp32.
  BufferId normed_;  // In the backward pass, its gradient.
  BufferId result_;
  BufferId grad_gated_;
};

}  // namespace shardtune::model
