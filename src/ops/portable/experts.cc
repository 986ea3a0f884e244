#include <limits>

#include "ops/portable/portable_kernels.h"

namespace shardtune::ops::portable {
namespace {

// [tokens, experts]
at::Tensor scores_of(const at::Tensor& logits, const RoutingRule& rule) {
  const at::Tensor scaled = logits.mul(rule.logit_scale);
  return rule.score == RoutingRule::Score::kSoftmax ? scaled.softmax(1) : scaled.sigmoid();
}

at::Tensor row_sums(const at::Tensor& values) { return values.sum(1, /*keepdim=*/true); }

at::Tensor without_closed_groups(const at::Tensor& merits, const RoutingRule& rule) {
  if (rule.open_groups == rule.groups) return merits;
  const at::Tensor by_group = merits.unflatten(1, {rule.groups, -1});
  const at::Tensor strengths = std::get<0>(by_group.topk(rule.group_leaders, 2)).sum(2);
  const at::Tensor open = std::get<1>(strengths.topk(rule.open_groups, 1));
  const at::Tensor is_closed = strengths.new_ones(strengths.sizes(), at::kBool).scatter_(1, open, false);
  return by_group.masked_fill(is_closed.unsqueeze(2), -std::numeric_limits<float>::infinity()).flatten(1);
}

}  // namespace

void PortableKernels::route(const Routing& call) {
  if (call.logits.rows == 0) return;
  const RoutingRule& rule = call.rule;
  const at::Tensor scores = scores_of(view_(call.logits), rule);
  const at::Tensor merits = call.choice_bias ? scores.add(view_(call.choice_bias)) : scores;
  const at::Tensor chosen = std::get<1>(without_closed_groups(merits, rule).topk(call.chosen.cols, 1));
  const at::Tensor weights = scores.gather(1, chosen);
  if (rule.renormalises) weights.div_(row_sums(weights).add_(rule.eps));
  if (call.expert_scales) weights.mul_(view_(call.expert_scales).expand_as(scores).gather(1, chosen));
  view_(call.chosen).copy_(chosen);
  view_(call.weights).copy_(weights.mul_(rule.scale));
  if (call.shares) view_(call.shares).add_(scores.div(row_sums(scores)).sum(0, /*keepdim=*/true));
}

void PortableKernels::route_backward(const Routing& call, const RoutingGradients& grads) {
  if (call.logits.rows == 0) return;
  const RoutingRule& rule = call.rule;
  const at::Tensor scores = scores_of(view_(call.logits), rule);
  const at::Tensor chosen = view_(call.chosen).to(at::kLong);
  const auto by_expert = [&](const at::Tensor& values) {
    return scores.new_zeros(scores.sizes()).scatter_(1, chosen, values);
  };
  const at::Tensor picked = scores.gather(1, chosen);
  const at::Tensor total = row_sums(picked).add_(rule.eps);
  const at::Tensor parts = rule.renormalises ? picked.div(total) : picked;

  const at::Tensor grad = view_(grads.weights).mul(rule.scale);
  if (grads.expert_scales) view_(grads.expert_scales).add_(by_expert(grad.mul(parts)).sum(0, /*keepdim=*/true));
  if (call.expert_scales) grad.mul_(view_(call.expert_scales).expand_as(scores).gather(1, chosen));
  if (rule.renormalises) grad.sub_(row_sums(grad.mul(parts))).div_(total);

  const at::Tensor grad_scores = by_expert(grad);
  if (grads.shares) {
    const at::Tensor all = row_sums(scores);
    const at::Tensor slopes = view_(grads.shares);
    grad_scores.add_(slopes.sub(row_sums(scores.mul(slopes)).div_(all)).div_(all));
  }
  if (rule.score == RoutingRule::Score::kSoftmax) {
    grad_scores.sub_(row_sums(grad_scores.mul(scores)));
  } else {
    grad_scores.mul_(scores.neg().add_(1));
  }
  view_(grads.logits).copy_(grad_scores.mul_(scores).mul_(rule.logit_scale));
}

void PortableKernels::grouped_matmul(const GroupedMatmul& call) {
  const RowGroups& groups = call.groups;
  for (int64_t group = 0; group < groups.count(); ++group) {
    const Matrix in = groups.rows_of(call.in, group);
    const Matrix out = groups.rows_of(call.out, group);
    if (out.size() == 0) continue;
    const Operand weight = groups.factor_of(call.weights, group);
    call.int8 ? multiply_by_weight({in, weight, out, call.write, true})
              : matmul(in, weight, out, call.write, call.scale);
    if (call.thin)
      matmul(groups.rows_of(call.thin, group), groups.factor_of(call.thin_weights, group), out, Write::kAdd,
             call.thin_scale);
  }
}

void PortableKernels::grouped_outer_product(RowGroups groups, Matrix a, Matrix b, Matrix out, Write write,
                                            float scale) {
  for (int64_t group = 0; group < groups.count(); ++group) {
    const Matrix left = groups.rows_of(a, group);
    const Matrix result = groups.matrix_of(out, group);
    if (left.rows > 0) matmul(transposed(left), groups.rows_of(b, group), result, write, scale);
    if (left.rows == 0 && write == Write::kOverwrite) zero(result);
  }
}

}  // namespace shardtune::ops::portable
