#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/sigmoid_backward.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>

#include "ops/portable/portable_kernels.h"

namespace shardtune::ops::portable {
namespace {

// [rows, 2 n] as its even and its odd columns.
std::pair<at::Tensor, at::Tensor> split_pairs(const at::Tensor& pairs) {
  const at::Tensor by_pair = pairs.unflatten(1, {-1, 2});
  return {by_pair.select(2, 0), by_pair.select(2, 1)};
}

}  // namespace

at::Tensor open_gate(const at::Tensor& gate, Gate kind) {
  if (kind == Gate::kSilu) return at::silu(gate);
  if (kind == Gate::kTanhGelu) return at::gelu(gate, "tanh");
  if (kind == Gate::kSigmoid) return gate.sigmoid();
  return kind == Gate::kIdentity ? gate.clone() : gate.relu().square_();
}

at::Tensor open_gate_backward(const at::Tensor& grad, const at::Tensor& gate, Gate kind) {
  if (kind == Gate::kSilu) return at::silu_backward(grad, gate);
  if (kind == Gate::kTanhGelu) return at::gelu_backward(grad, gate, "tanh");
  if (kind == Gate::kSigmoid) return at::sigmoid_backward(grad, gate.sigmoid());
  return kind == Gate::kIdentity ? grad : gate.relu().mul_(grad).mul_(2);
}

void PortableKernels::gate(const Gating& in, Matrix out, Gate kind) {
  if (out.size() == 0) return;
  const at::Tensor opened = open_gate(view_.fp32(in.gate), kind);
  view_(out).copy_(in.value ? opened.mul_(view_(in.value)) : opened);
}

void PortableKernels::gate_backward(const Gating& in, Matrix grad_out, const Gating& grads, Gate kind) {
  if (grad_out.size() == 0) return;
  const at::Tensor gates = view_.fp32(in.gate);
  const at::Tensor grad = view_.fp32(grad_out);
  view_(grads.gate).copy_(open_gate_backward(in.value ? grad.mul(view_(in.value)) : grad, gates, kind));
  if (in.value) view_(grads.value).copy_(open_gate(gates, kind).mul_(grad));
}

void PortableKernels::clamped_gate(Matrix pairs, Matrix out, ClampedGate kind) {
  if (out.size() == 0) return;
  const auto [gates, ups] = split_pairs(view_.fp32(pairs));
  const at::Tensor capped = gates.clamp_max(kind.limit);
  view_(out).copy_(capped.mul(kind.alpha).sigmoid_().mul_(capped).mul_(ups.clamp(-kind.limit, kind.limit).add_(1)));
}

// g sigmoid(alpha g) is SiLU(alpha g) / alpha, and so has SiLU's slope at alpha g.
void PortableKernels::clamped_gate_backward(Matrix pairs, Matrix grad_out, Matrix grad_pairs, ClampedGate kind) {
  if (grad_out.size() == 0) return;
  const auto [gates, ups] = split_pairs(view_.fp32(pairs));
  const auto [grad_gates, grad_ups] = split_pairs(view_(grad_pairs));
  const at::Tensor stretched = gates.clamp_max(kind.limit).mul_(kind.alpha);
  const at::Tensor grad_opened = ups.clamp(-kind.limit, kind.limit).add_(1).mul_(view_(grad_out));
  grad_gates.copy_(at::silu_backward(grad_opened, stretched).masked_fill_(gates.gt(kind.limit), 0));
  grad_ups.copy_(at::silu(stretched).div_(kind.alpha).mul_(view_(grad_out)).masked_fill_(ups.abs().gt(kind.limit), 0));
}

}  // namespace shardtune::ops::portable
