#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "model/blocks/mixer.h"
#include "model/blocks/rope_table.h"

namespace shardtune::model {

struct AttentionSettings {
  // What the first linear modules give.
  enum class Projected : uint8_t {
    kPlain,          // [queries | keys | values]
    kGatesLast,      // [queries | keys | values | gates]. The result is multiplied by sigmoid(gate).
    kGatesByHead,    // The same, but with each head's gate after its query.
    kKeysAreValues,  // [queries | keys], and the values are the keys before their norm and RoPE.
    kOnlyQueries,    // The keys and values are `shared` by an earlier layer.
  };

  int64_t query_width() const { return heads * head_dim; }
  int64_t key_width() const { return key_heads * head_dim; }

  Residual residual;
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t head_dim = 0;
  std::vector<Module> query_key_value;  // Any number of modules, with their outputs side by side.
  Projected projected = Projected::kPlain;
  Module out;
  // Before RoPE. One that is `head_dim` wide is over each head, and a wider one over them all.
  std::optional<NormModule> query_norm;
  std::optional<NormModule> key_norm;
  std::optional<NormModule> value_norm;
  std::shared_ptr<const Rope> rope;  // May be null.
  float scale = 0;                   // These three as in ops::Attention.
  int64_t window = 0;
  float score_cap = 0;
  std::optional<Module> sinks;  // [heads]
  Side shared;                  // [keys | values] after RoPE, which this gives or takes. May be null.
};

struct AttentionShape {
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t head_dim = 0;
  bool is_capped = false;
};

// What the attention kernels take beyond their operands.
Cost attention_cost(const AttentionShape& shape, int64_t tokens);

// Causal self-attention with grouped queries, inside each sample.
class Attention final : public Mixer {
 public:
  explicit Attention(const AttentionSettings& settings);

  Cost cost(int64_t tokens) const override;
  Mixing mixing() const override { return {settings_.query_width(), settings_.window}; }
  const Rope* rope() const override { return settings_.rope.get(); }

 private:
  struct Columns;

  // A norm on the queries, the keys or the values.
  struct HeadNorm {
    NormId norm;
    BufferId before;  // Its input, in fp32.
  };

  void mix(const BlockCall& call) const override;
  ops::Matrix mixed(const BlockCall& call) const override;
  void mix_backward(const BlockCall& call, const ops::Matrix& grad_mixed, const ops::Matrix& grad_in) const override;

  bool has(AttentionSettings::Projected form) const { return settings_.projected == form; }
  void project(const BlockCall& call, const Columns& heads) const;
  ops::Matrix projected_gradient(const BlockCall& call, const Columns& grad) const;
  void regroup(const BlockCall& call, const ops::Matrix& by_head, const Columns& apart, bool backward) const;
  void rotate(const BlockCall& call, const Columns& heads, bool inverse) const;
  HeadNorm declare_head_norm(const std::optional<NormModule>& norm, int64_t width);
  void norm_heads(const BlockCall& call, const HeadNorm& own, const ops::Matrix& heads) const;
  void norm_heads_backward(const BlockCall& call, const HeadNorm& own, const ops::Matrix& grad) const;
  ops::Matrix cache_of(const BlockCall& call) const;
  ops::Attention kernel_call(const BlockCall& call) const;

  AttentionSettings settings_;
  LinearId query_key_value_;
  HeadNorm query_norm_;
  HeadNorm key_norm_;
  HeadNorm value_norm_;
  WeightId sinks_;
  SideId shared_;

  BufferId heads_;        // [tokens, queries | keys | values | gates], after the norms and RoPE.
  BufferId by_head_;      // The projections with gates by head, or their gradient.
  BufferId attended_;     // [tokens, queries]
  BufferId gated_;        // Likewise.
  BufferId log_sum_exp_;  // [tokens, heads]
  BufferId cache_;        // [cached tokens, keys | values]
  BufferId after_norm_;   // What a head norm wrote, or its gradient.
  BufferId grad_before_norm_;
  BufferId grad_heads_;
};

}  // namespace shardtune::model
