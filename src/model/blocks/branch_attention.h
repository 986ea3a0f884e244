#pragma once

#include "model/block_call.h"

namespace shardtune::model {

// Attention over a micro-batch in which sequences may share their start. All other work on a stem is done once, but the
// kernels take whole sequences. So each is copied out with its stem, as many at a time as a micro-batch has room for,
// and the gradients of a stem's copies are summed.
class BranchAttention {
 public:
  BranchAttention() = default;

  // Reserves its buffers in `block`. The widths are those of all heads together.
  BranchAttention(Block& block, int64_t heads, int64_t query_width, int64_t key_width);

  // As Kernels::attention and attention_backward, for segments with `call.stems`.
  void forward(const BlockCall& call, const ops::Attention& shared) const;
  void backward(const BlockCall& call, const ops::Attention& shared, const ops::AttentionGradients& grads) const;

 private:
  struct Part;

  std::vector<Part> parts_of(const BlockCall& call) const;
  ops::Attention copy_out(const BlockCall& call, const ops::Attention& shared, const Part& part) const;

  // These have a row for each token of a part's whole sequences.
  BufferId heads_;  // [queries | keys | values]
  BufferId out_;
  BufferId log_sum_exp_;
  BufferId grad_out_;
  BufferId grad_heads_;
  BufferId grad_sums_;  // [tokens, queries | keys | values] in fp32, with the micro-batch's own rows.
};

}  // namespace shardtune::model
