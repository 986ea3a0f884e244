#pragma once

#include "model/blocks/attention.h"

namespace shardtune::model {

struct LatentAttentionSettings {
  // From a few numbers for each token, through a norm, to all the heads.
  struct Expansion {
    NormModule norm;
    Module linear;
  };

  Residual residual;
  int64_t heads = 0;
  int64_t plain_dim = 0;    // A query or key is this many elements,
  int64_t rotated_dim = 0;  // and then this many that RoPE rotates. All the keys share those.
  int64_t value_dim = 0;
  bool rotates_neighbours = true;
  Module query;   // Gives the queries, or their latent.
  Module latent;  // Gives [the latent of the keys and values | the keys' rotated part].
  std::optional<Expansion> query_expansion;
  Expansion expansion;  // To each head's [plain key | value].
  Module out;
  std::shared_ptr<const Rope> rope;
  float scale = 0;
};

// DeepSeek's multi-head latent attention. The heads are expanded for the usual attention kernels, as
// [rotated | plain], and padded with zeros to one size for keys and values.
class LatentAttention final : public Mixer {
 public:
  explicit LatentAttention(const LatentAttentionSettings& settings);

  Cost cost(int64_t tokens) const override;
  Mixing mixing() const override { return {width_}; }
  const Rope* rope() const override { return settings_.rope.get(); }

 private:
  struct Expander {
    NormId norm;
    LinearId linear;
    BufferId latent;  // In fp32.
    BufferId normed;
    BufferId grad_normed;
    BufferId grad_latent;
  };

  void mix(const BlockCall& call) const override;
  ops::Matrix mixed(const BlockCall& call) const override;
  void mix_backward(const BlockCall& call, const ops::Matrix& grad_mixed, const ops::Matrix& grad_in) const override;

  Expander declare_expander(const LatentAttentionSettings::Expansion& expansion);
  void rearrange(const BlockCall& call, const ops::Matrix& heads, bool backward) const;
  ops::Matrix queries_of(const BlockCall& call) const;
  ops::Matrix latent_of(const BlockCall& call) const;
  ops::Attention kernel_call(const BlockCall& call) const;

  LatentAttentionSettings settings_;
  int64_t head_dim_;  // Padded.
  int64_t width_;     // Of all the heads.
  LinearId first_;
  std::optional<Expander> query_expander_;
  Expander expander_;

  // Each of these three also holds its own gradient.
  BufferId projected_;
  BufferId expanded_queries_;
  BufferId expanded_;
  BufferId heads_;  // [tokens, queries | keys | values]
  BufferId attended_;
  BufferId unpadded_;
  BufferId log_sum_exp_;
  BufferId cache_;
  BufferId grad_attended_;
  BufferId grad_heads_;
};

}  // namespace shardtune::model
