#include <ATen/ops/cat.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/linalg_solve_triangular.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/softplus.h>
#include <ATen/ops/stack.h>
#include <c10/core/AutogradState.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/autograd.h>

#include <cmath>
#include <vector>

#include "base/quantity.h"
#include "ops/portable/chunked_scan.h"
#include "ops/portable/portable_kernels.h"
#include "ops/portable/unfolded_trees.h"

namespace shardtune::ops::portable {
namespace {

Matrix tokens_of(const Matrix& all, const Segment& segment) {
  return all.row_range(segment.first_query, segment.queries);
}

// A segment's inputs after the ones before them: [taps - 1 + tokens, channels].
at::Tensor convolution_window(const TensorViewer& view, const Convolution& call, const Segment& segment) {
  const at::Tensor in = view.fp32(tokens_of(call.in, segment));
  const int64_t before = call.weight.cols - 1;
  if (segment.begins_text() || before == 0) return at::constant_pad_nd(in, {0, 0, before, 0});
  return at::cat({view(call.states.row_range(segment.text, 1)).view({before, call.in.cols}), in});
}

at::Tensor convolved(const TensorViewer& view, const Convolution& call, const at::Tensor& window, int64_t tokens) {
  const at::Tensor sum = window.new_zeros({tokens, call.in.cols});
  if (call.bias) sum.add_(view(call.bias));
  for (int64_t tap = 0; tap < call.weight.cols; ++tap)
    sum.addcmul_(window.narrow(0, tap, tokens), view(call.weight).select(1, tap));
  return sum;
}

// One segment's operands in fp32, in the order of `inputs_of`. Those that the call lacks are undefined.
enum ScanInput : uint8_t { kQuery, kKey, kValue, kRate, kStrength, kLogDecay, kRateBias, kSkip, kScanInputs };
using ScanInputs = std::array<at::Tensor, kScanInputs>;

// Of a Recurrence, or of its gradients.
template <typename Call>
std::array<Matrix, kScanInputs> operands_of(const Call& call, const Segment& segment) {
  const auto own = [&](const Matrix& all) { return tokens_of(all, segment); };
  return {own(call.query),    own(call.key),  own(call.value), own(call.rate),
          own(call.strength), call.log_decay, call.rate_bias,  call.skip};
}

ScanInputs inputs_of(const TensorViewer& view, const Recurrence& call, const Segment& segment) {
  ScanInputs inputs;
  for (size_t i = 0; const Matrix& operand : operands_of(call, segment))
    inputs[i++] = operand ? view.fp32(operand) : at::Tensor();
  return inputs;
}

// The chunks of one segment, one after the other.
class SegmentChunks final : public ChunkOrder {
 public:
  SegmentChunks(const TensorViewer& view, const Recurrence& call, const Segment& segment)
      : view_(view), call_(call), segment_(segment) {}

  at::Tensor in_chunks(const at::Tensor& values) const override {
    const int64_t padding = round_up(segment_.queries, kChunkTokens) - segment_.queries;
    return at::constant_pad_nd(values, {0, 0, 0, 0, 0, padding}).unflatten(0, {-1, kChunkTokens}).transpose(1, 2);
  }

  at::Tensor by_token(const at::Tensor& chunks) const override {
    return chunks.transpose(1, 2).flatten(0, 1).narrow(0, 0, segment_.queries);
  }

  std::pair<at::Tensor, at::Tensor> carry(const ChunkTerms& terms) const override {
    const Matrix stored = call_.states.row_range(segment_.text, 1);
    at::Tensor state = terms.kept.new_zeros({call_.value_heads(), call_.key_dim, call_.value_dim()});
    if (!segment_.begins_text()) state.copy_(view_(stored).view_as(state));
    // Unlike indexing, `unbind` has a backward pass that is linear in the chunks.
    const std::vector<at::Tensor> recalling =
        call_.is_delta_rule() ? terms.recalling.unbind() : std::vector<at::Tensor>();
    std::vector<at::Tensor> updates = terms.written.unbind();
    const std::vector<at::Tensor> kept = terms.kept.unbind();
    const std::vector<at::Tensor> lasting_keys = terms.lasting_keys.unbind();
    std::vector<at::Tensor> starts;
    for (size_t chunk = 0; chunk < updates.size(); ++chunk) {
      starts.push_back(state);
      if (call_.is_delta_rule()) updates[chunk] = updates[chunk].baddbmm(recalling[chunk], state, 1, -1);
      state = state.mul(kept[chunk]).baddbmm(lasting_keys[chunk], updates[chunk]);
    }
    if (stored) view_(stored).copy_(state.reshape({1, -1}));
    return {at::stack(updates), at::stack(starts)};
  }

 private:
  const TensorViewer& view_;
  const Recurrence& call_;
  Segment segment_;
};

at::Tensor scanned(const Recurrence& call, const ScanInputs& in, const ChunkOrder& order) {
  const int64_t heads = call.value_heads();
  const auto for_each_value_head = [&](const at::Tensor& side_by_side, double length) {
    at::Tensor rows = side_by_side.unflatten(1, {-1, 1, call.key_dim});
    if (call.is_delta_rule())
      rows = rows.mul(rows.square().sum(3, /*keepdim=*/true).add(Recurrence::kLengthEps).rsqrt().mul(length));
    return order.in_chunks(rows.expand({-1, -1, heads / call.key_heads(), -1}).flatten(1, 2));
  };
  const at::Tensor query = for_each_value_head(in[kQuery], 1 / std::sqrt(call.key_dim));
  const at::Tensor key = for_each_value_head(in[kKey], 1);
  const at::Tensor value = in[kValue].unflatten(1, {heads, -1});
  const at::Tensor rate = at::softplus(in[kRate].add(in[kRateBias])).clamp(call.lowest_rate, call.highest_rate);
  const at::Tensor strength = order.in_chunks((call.is_delta_rule() ? in[kStrength].sigmoid() : rate).unsqueeze(2));

  const at::Tensor log_kept = order.in_chunks(rate.mul(in[kLogDecay].exp()).neg().unsqueeze(2)).cumsum(2);
  const int64_t chunk_tokens = key.size(2);
  const at::Tensor is_later = key.new_ones({chunk_tokens, chunk_tokens}, at::kBool).triu(1);
  const at::Tensor between = log_kept.sub(log_kept.mT()).masked_fill(is_later, -INFINITY).exp();
  const at::Tensor since_start = log_kept.exp();
  const at::Tensor until_end = log_kept.narrow(2, chunk_tokens - 1, 1).sub(log_kept).exp();

  ChunkTerms terms{.written = order.in_chunks(value).mul(strength)};
  if (call.is_delta_rule()) {
    const at::Tensor overlaps = key.matmul(key.mT()).mul(between).mul(strength).tril(-1);
    const auto solve = [&](const at::Tensor& right) {
      // A lone token overlaps with none, so a GPU's check at start-up need not load cuSOLVER.
      if (value.size(0) == 1) return right.mT().contiguous().mT();  // Laid out as a solution is.
      return at::linalg_solve_triangular(overlaps, right, /*upper=*/false, /*left=*/true, /*unitriangular=*/true);
    };
    terms.written = solve(terms.written);
    terms.recalling = solve(key.mul(since_start.mul(strength)));
  }
  terms.kept = since_start.narrow(2, chunk_tokens - 1, 1);
  terms.lasting_keys = key.mul(until_end).mT();
  const auto [updates, starts] = order.carry(terms);
  const at::Tensor within = query.matmul(key.mT()).mul(between).matmul(updates);
  const at::Tensor out = order.by_token(query.mul(since_start).matmul(starts).add(within));
  return (call.skip ? out.addcmul(value, in[kSkip].unsqueeze(2)) : out).flatten(1);
}

}  // namespace

void scan(const TensorViewer& view, const Recurrence& call, const Segment& rows, const ChunkOrder& order) {
  view(tokens_of(call.out, rows)).copy_(scanned(call, inputs_of(view, call, rows), order));
}

void scan_backward(const TensorViewer& view, const Recurrence& call, const RecurrenceGradients& grads,
                   const Segment& rows, const ChunkOrder& order) {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);  // The work must stay on this stream.
  const ScanInputs inputs = inputs_of(view, call, rows);
  const std::array<Matrix, kScanInputs> wanted = operands_of(grads, rows);
  for (size_t i = 0; i < kScanInputs; ++i) {
    if (wanted[i]) inputs[i].requires_grad_();
  }
  {
    const at::AutoGradMode with_graph(true);
    torch::autograd::backward({scanned(call, inputs, order)}, {view.fp32(tokens_of(grads.out, rows))});
  }
  for (size_t i = 0; i < kScanInputs; ++i) {
    if (!wanted[i]) continue;
    i < kLogDecay ? view(wanted[i]).copy_(inputs[i].grad()) : view(wanted[i]).add_(inputs[i].grad());
  }
}

void PortableKernels::convolution(const Convolution& call) {
  if (has_branches(call.segments)) return convolve_unfolded(*this, call);
  for (const Segment& segment : call.segments) {
    const at::Tensor window = convolution_window(view_, call, segment);
    const at::Tensor sum = convolved(view_, call, window, segment.queries);
    view_(tokens_of(call.out, segment)).copy_(call.silu ? at::silu(sum) : sum);
    if (call.states.size() > 0)
      view_(call.states.row_range(segment.text, 1)).copy_(window.slice(0, segment.queries).reshape({1, -1}));
  }
}

void PortableKernels::convolution_backward(const Convolution& call, const ConvolutionGradients& grads) {
  if (has_branches(call.segments)) return convolve_unfolded_backward(*this, call, grads);
  const int64_t taps = call.weight.cols;
  for (const Segment& segment : call.segments) {
    const int64_t tokens = segment.queries;
    const at::Tensor window = convolution_window(view_, call, segment);
    at::Tensor grad = view_.fp32(tokens_of(grads.out, segment));
    if (call.silu) grad = at::silu_backward(grad, convolved(view_, call, window, tokens));
    if (grads.bias) view_(grads.bias).add_(grad.sum(0));
    const at::Tensor grad_window = window.new_zeros(window.sizes());
    for (int64_t tap = 0; tap < taps; ++tap) {
      grad_window.narrow(0, tap, tokens).addcmul_(grad, view_(call.weight).select(1, tap));
      if (grads.weight) view_(grads.weight).select(1, tap).add_(grad.mul(window.narrow(0, tap, tokens)).sum(0));
    }
    view_(tokens_of(grads.in, segment)).copy_(grad_window.slice(0, taps - 1));
  }
}

void PortableKernels::recurrence(const Recurrence& call) {
  if (has_branches(call.segments)) return scan_unfolded(*this, call);
  for (const Segment& segment : call.segments) scan(view_, call, segment, SegmentChunks(view_, call, segment));
}

void PortableKernels::recurrence_backward(const Recurrence& call, const RecurrenceGradients& grads) {
  if (has_branches(call.segments)) return scan_unfolded_backward(*this, call, grads);
  for (const Segment& segment : call.segments)
    scan_backward(view_, call, grads, segment, SegmentChunks(view_, call, segment));
}

}  // namespace shardtune::ops::portable
