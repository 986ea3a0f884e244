// The arithmetic between a layer's products, and the head's.
#include <algorithm>
#include <bit>
#include <vector>

#include "ops/gpu/fused/fused_kernels.h"
#include "ops/gpu/kernels/calls.h"

namespace shardtune::ops::gpu {
namespace {

bool fits_a_warp(const Routing& call) {
  return call.logits.cols <= kernels::Route::kMostExperts && call.chosen.cols <= kernels::kWarp &&
         call.rule.groups <= kernels::kWarp;
}

}  // namespace

void FusedKernels::rms_norm(Matrix in, Matrix weight, float eps, Matrix out) {
  if (!trusts<kernels::Norm>()) return StreamKernels::rms_norm(in, weight, eps, out);
  const int lanes = lanes_for(in.cols);
  launch_threads(in.rows * lanes, kernels::Norm{in, weight.flat(), {}, out, eps, /*centres=*/false, lanes});
}

void FusedKernels::layer_norm(Matrix in, Matrix weight, Matrix bias, float eps, Matrix out) {
  if (!trusts<kernels::Norm>()) return StreamKernels::layer_norm(in, weight, bias, eps, out);
  const int lanes = lanes_for(in.cols);
  launch_threads(in.rows * lanes, kernels::Norm{in, weight.flat(), bias.flat(), out, eps, /*centres=*/true, lanes});
}

void FusedKernels::rms_norm_backward(Matrix in, Matrix weight, float eps, Matrix grad_out, Matrix grad_in,
                                     Matrix grad_weight) {
  if (!trusts<kernels::NormBackward>())
    return StreamKernels::rms_norm_backward(in, weight, eps, grad_out, grad_in, grad_weight);
  norm_backward(/*centres=*/false, in, weight, eps, grad_out, grad_in, grad_weight, {});
}

void FusedKernels::layer_norm_backward(Matrix in, Matrix weight, float eps, Matrix grad_out, Matrix grad_in,
                                       Matrix grad_weight, Matrix grad_bias) {
  if (!trusts<kernels::NormBackward>())
    return StreamKernels::layer_norm_backward(in, weight, eps, grad_out, grad_in, grad_weight, grad_bias);
  norm_backward(/*centres=*/true, in, weight, eps, grad_out, grad_in, grad_weight, grad_bias);
}

void FusedKernels::norm_backward(bool centres, Matrix in, Matrix weight, float eps, Matrix grad_out, Matrix grad_in,
                                 Matrix grad_weight, Matrix grad_bias) {
  // Enough to fill any GPU. Each team writes a row of terms, so more would only add to the traffic.
  constexpr int64_t kMostThreadBlocks = 1024;
  const int lanes = lanes_for(in.cols);
  const int64_t for_all_rows = ceil_div(in.rows * lanes, kernels::kThreads);
  const int64_t thread_blocks = grad_weight ? std::min(for_all_rows, kMostThreadBlocks) : for_all_rows;
  const int64_t teams = std::min(in.rows, thread_blocks * kernels::kThreads / lanes);
  const Scratch weight_terms = scratch(grad_weight ? teams : 0, in.cols);
  const Scratch bias_terms = scratch(grad_bias ? teams : 0, in.cols);
  launch_blocks(thread_blocks, kernels::NormBackward{in, weight.flat(), grad_out, grad_in, weight_terms.matrix,
                                                     bias_terms.matrix, eps, centres, lanes});
  add_columns(weight_terms.matrix, grad_weight);
  add_columns(bias_terms.matrix, grad_bias);
}

void FusedKernels::gate(const Gating& in, Matrix out, Gate kind) {
  if (!trusts<kernels::Activate>()) return StreamKernels::gate(in, out, kind);
  launch_packs(out, kernels::Activate{in, out, kind});
}

void FusedKernels::gate_backward(const Gating& in, Matrix grad_out, const Gating& grads, Gate kind) {
  if (!trusts<kernels::ActivateBackward>()) return StreamKernels::gate_backward(in, grad_out, grads, kind);
  launch_packs(grad_out, kernels::ActivateBackward{in, grad_out, grads, kind});
}

void FusedKernels::clamped_gate(Matrix pairs, Matrix out, ClampedGate kind) {
  if (!trusts<kernels::ActivateClamped>()) return StreamKernels::clamped_gate(pairs, out, kind);
  launch_packs(out, kernels::ActivateClamped{pairs, out, kind});
}

void FusedKernels::clamped_gate_backward(Matrix pairs, Matrix grad_out, Matrix grad_pairs, ClampedGate kind) {
  if (!trusts<kernels::ActivateClampedBackward>())
    return StreamKernels::clamped_gate_backward(pairs, grad_out, grad_pairs, kind);
  launch_packs(grad_out, kernels::ActivateClampedBackward{pairs, grad_out, grad_pairs, kind});
}

void FusedKernels::rope(Matrix heads, Matrix angles, bool inverse, int64_t head_dim) {
  if (!trusts<kernels::Rope>()) return StreamKernels::rope(heads, angles, inverse, head_dim);
  if (heads.size() == 0) return;
  const int64_t width = head_dim > 0 ? head_dim : angles.cols;
  launch_threads(heads.size() / width * kernels::packs_in(angles.cols / 2),
                 kernels::Rope{heads, angles, width, inverse ? -1.0F : 1.0F});
}

void FusedKernels::copy_heads(const HeadParts& in, const HeadParts& out, int64_t heads, int64_t width) {
  if (!trusts<kernels::CopyHeads>()) return StreamKernels::copy_heads(in, out, heads, width);
  launch_threads(out.matrix.rows * (out.pitch == 0 ? 1 : heads) * kernels::packs_in(width),
                 kernels::CopyHeads{in, out, heads, width});
}

void FusedKernels::attention_sinks(const Attention& call, Matrix sinks) {
  if (!trusts<kernels::Sinks>()) return StreamKernels::attention_sinks(call, sinks);
  const int lanes = lanes_for(call.head_dim);
  launch_threads(call.log_sum_exp.size() * lanes, kernels::Sinks{sinks, call.out, call.log_sum_exp, lanes});
}

void FusedKernels::attention_sinks_backward(const Attention& call, Matrix sinks, Matrix grad_out, Matrix grad_sinks) {
  if (!trusts<kernels::SinksBackward>())
    return StreamKernels::attention_sinks_backward(call, sinks, grad_out, grad_sinks);
  const int lanes = lanes_for(call.head_dim);
  const Scratch terms = scratch(call.out.rows, sinks.cols);
  launch_threads(terms.matrix.size() * lanes,
                 kernels::SinksBackward{sinks, call.out, call.log_sum_exp, grad_out, terms.matrix, lanes});
  add_columns(terms.matrix, grad_sinks);
}

void FusedKernels::route(const Routing& call) {
  if (!fits_a_warp(call) || !trusts<kernels::Route>()) return StreamKernels::route(call);
  const Scratch terms = scratch(call.shares ? call.logits.rows : 0, call.logits.cols);
  launch_threads(call.logits.rows * kernels::kWarp, kernels::Route{call, terms.matrix});
  add_columns(terms.matrix, call.shares);
}

void FusedKernels::route_backward(const Routing& call, const RoutingGradients& grads) {
  if (!fits_a_warp(call) || !trusts<kernels::RouteBackward>()) return StreamKernels::route_backward(call, grads);
  const Scratch terms = scratch(grads.expert_scales ? call.logits.rows : 0, call.logits.cols);
  launch_threads(call.logits.rows * kernels::kWarp, kernels::RouteBackward{call, grads, terms.matrix});
  add_columns(terms.matrix, grads.expert_scales);
}

void FusedKernels::soft_cap(Matrix values, float cap) {
  if (!trusts<kernels::SoftCap>()) return StreamKernels::soft_cap(values, cap);
  launch_packs(values, kernels::SoftCap{values, cap});
}

void FusedKernels::soft_cap_backward(Matrix capped, float cap, Matrix grad) {
  if (!trusts<kernels::SoftCapBackward>()) return StreamKernels::soft_cap_backward(capped, cap, grad);
  launch_packs(grad, kernels::SoftCapBackward{capped, grad, cap});
}

void FusedKernels::softmax_tile(Matrix logits, int64_t first_id, Matrix targets, Matrix state, Matrix others,
                                Matrix running) {
  if (!trusts<kernels::SoftmaxTile>())
    return StreamKernels::softmax_tile(logits, first_id, targets, state, others, running);
  const int lanes = lanes_for(logits.cols);
  launch_threads(logits.rows * lanes, kernels::SoftmaxTile{logits, targets, state, others, running, first_id, lanes});
}

void FusedKernels::softmax_log_probs(Matrix state, Matrix out) {
  if (!trusts<kernels::FinishSoftmax>()) return StreamKernels::softmax_log_probs(state, out);
  launch_threads(state.rows, kernels::FinishSoftmax{{.state = state}, out});
}

void FusedKernels::softmax_scales(const SoftmaxScales& call) {
  if (!trusts<kernels::FinishSoftmax>()) return StreamKernels::softmax_scales(call);
  launch_threads(call.state.rows, kernels::FinishSoftmax{call, {}});
}

void FusedKernels::sample_tokens(Matrix logits, std::span<const RowSampling> rows, Matrix out) {
  const auto is_plain = [](const RowSampling& row) {
    return row.repetition_penalty == 1 && (row.is_greedy || (row.top_k == 0 && row.top_p == 1));
  };
  if (rows.empty() || !std::ranges::all_of(rows, is_plain) || !trusts<kernels::SampleTokens>())
    return StreamKernels::sample_tokens(logits, rows, out);
  std::vector<int32_t> words;
  for (const RowSampling& row : rows) {
    words.insert(words.end(), {std::bit_cast<int32_t>(row.inverse_temperature), row.is_greedy ? 1 : 0,
                               static_cast<int32_t>(row.key), static_cast<int32_t>(row.key >> 32)});
  }
  const at::Tensor settings = upload(host_matrix(std::span(words), logits.rows));
  const int lanes = lanes_for(logits.cols);
  launch_threads(logits.rows * lanes, kernels::SampleTokens{logits, matrix_of(settings, DType::kI32), out, lanes});
}

}  // namespace shardtune::ops::gpu
