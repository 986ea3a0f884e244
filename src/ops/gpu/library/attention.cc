// What comes before attention, and the choice between its two forms.
#include <algorithm>

#include "ops/gpu/kernels/mixing_calls.h"
#include "ops/gpu/library/library_kernels.h"
#include "ops/portable/unfolded_trees.h"

namespace shardtune::ops::gpu {

void LibraryKernels::norm_heads(const HeadsNorm& call) {
  if (call.bias || !trusts<kernels::NormHeads>()) return FusedKernels::norm_heads(call);
  const int lanes = lanes_for(call.weight.cols);
  launch_threads(call.heads.size() / call.weight.cols * lanes,
                 kernels::NormHeads{call.heads, call.weight, call.before, call.eps, lanes});
}

void LibraryKernels::norm_heads_backward(const HeadsNorm& call, Matrix grad_weight, Matrix grad_bias) {
  if (call.bias || !trusts<kernels::NormHeads>())
    return FusedKernels::norm_heads_backward(call, grad_weight, grad_bias);
  // Enough to fill any GPU. Each team writes a row of terms.
  constexpr int64_t kMostThreadBlocks = 1024;
  const int64_t heads = call.heads.size() / call.weight.cols;
  const int lanes = lanes_for(call.weight.cols);
  const int64_t for_all_heads = ceil_div(heads * lanes, kernels::kThreads);
  const int64_t thread_blocks = grad_weight ? std::min(for_all_heads, kMostThreadBlocks) : for_all_heads;
  const int64_t teams = std::min(heads, thread_blocks * kernels::kThreads / lanes);
  const Scratch terms = scratch(grad_weight ? teams : 0, call.weight.cols);
  launch_blocks(thread_blocks,
                kernels::NormHeadsBackward{call.heads, call.weight, call.before, terms.matrix, call.eps, lanes});
  add_columns(terms.matrix, grad_weight);
}

void LibraryKernels::append_to_cache(Matrix rows, std::span<const Segment> segments, Matrix cache) {
  if (segments.size() <= 2) return FusedKernels::append_to_cache(rows, segments, cache);
  // As the halves of an int64, which is what ATen takes.
  std::vector<int32_t> places;
  for (const Segment& segment : segments) {
    for (int64_t key = segment.keys - segment.queries; key < segment.keys; ++key)
      places.insert(places.end(), {static_cast<int32_t>(segment.first_key + key), 0});
  }
  view_(cache).index_copy_(0, table(std::move(places)).view(at::kLong), view_(rows));
}

void LibraryKernels::attention(const Attention& call) {
  if (has_branches(call.segments)) return portable::attend_unfolded(*this, call);
  if (call.query.rows == 0) return;
  if (suits_flash(call)) return flash_attention(call);
  trusts<kernels::WeighKeys>() ? tiled_attention(call) : FusedKernels::attention(call);
}

void LibraryKernels::attention_backward(const Attention& call, const AttentionGradients& grads) {
  if (has_branches(call.segments)) return portable::attend_unfolded_backward(*this, call, grads);
  if (call.query.rows == 0) return;
  if (suits_flash(call)) return flash_attention_backward(call, grads);
  trusts<kernels::WeighKeys>() ? tiled_attention_backward(call, grads) : FusedKernels::attention_backward(call, grads);
}

}  // namespace shardtune::ops::gpu
