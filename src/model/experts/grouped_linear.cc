#include "model/experts/grouped_linear.h"

namespace shardtune::model {
namespace {

using ops::Matrix;
using ops::Write;

// The matrices of the experts at hand, one below the other.
struct ExpertParameters {
  explicit ExpertParameters(const GroupedLinear& linear) : projection(linear.whole.plan.projections.front()) {
    const auto part = [&](const Matrix& all) {
      const int64_t height = all.rows / linear.whole.plan.experts;
      return all.row_range(linear.first_expert * height, linear.groups.count() * height);
    };
    const auto view_of = [&](Slot slot) {
      if (slot == kAbsent) return unit::ParameterView();
      const unit::ParameterView& all = linear.whole.view.parameters[slot];
      return unit::ParameterView{part(all.weight), part(all.grad)};
    };
    weight = view_of(projection.weight);
    bias = view_of(projection.bias);
    a = view_of(linear.whole.adapters ? projection.lora_a : kAbsent);
    b = view_of(projection.lora_b);
  }

  const Projection& projection;
  unit::ParameterView weight;
  unit::ParameterView bias;
  unit::ParameterView a;
  unit::ParameterView b;
};

bool drops_inputs(const GroupedLinear& linear) { return linear.whole.plan.dropout > 0 && linear.noise_keys; }

ops::Draw draw_of(const GroupedLinear& linear) {
  return {linear.noise_keys, linear.whole.plan.projections.front().site};
}

Matrix input_of_adapter(const GroupedLinear& linear, const Matrix& in) {
  if (!drops_inputs(linear)) return in;
  const Matrix kept = linear.whole.memory.dropped.shaped(in.rows, in.cols);
  linear.whole.kernels.dropout(in, draw_of(linear), linear.whole.plan.dropout, kept, Write::kOverwrite);
  return kept;
}

Matrix make_low_rank(const GroupedLinear& linear, const Matrix& in, const ExpertParameters& own) {
  const Matrix low_rank = linear.whole.low_rank.top(in.rows);
  linear.whole.kernels.grouped_matmul({linear.groups, in, transposed(own.a.weight), low_rank});
  return low_rank;
}

// A run of neighbours at a time.
void fetch_chosen(const GroupedLinear& linear, const ExpertParameters& own) {
  const int64_t experts = linear.groups.count();
  const int64_t height = own.weight.weight.rows / experts;
  const std::span<const int64_t> starts = linear.groups.starts;
  for (int64_t first = 0, end = 0; first < experts; first = ++end) {
    while (end < experts && starts[end + 1] > starts[end]) ++end;
    if (end > first)
      linear.whole.view.fetch_rows(own.projection.weight, (linear.first_expert + first) * height,
                                   (end - first) * height);
  }
}

}  // namespace

void GroupedLinear::forward(const Matrix& in, const Matrix& out) const {
  const ExpertParameters own(*this);
  if (whole.view.fetch_rows) fetch_chosen(*this, own);
  ops::GroupedMatmul call{.groups = groups,
                          .in = in,
                          .weights = {own.weight.weight, !own.projection.transposed},
                          .out = out,
                          .int8 = whole.int8 && !own.projection.trains_weight};
  if (own.a.weight) {
    call.thin = make_low_rank(*this, input_of_adapter(*this, in), own);
    call.thin_weights = transposed(own.b.weight);
    call.thin_scale = whole.plan.lora_scale;
  }
  whole.kernels.grouped_matmul(call);
  if (has_bias()) whole.kernels.grouped_matmul({groups, bias_scales, own.bias.weight, out, Write::kAdd});
}

void GroupedLinear::backward(const Matrix& in, const Matrix& grad_out, const Matrix& grad_in, Write grad_write) const {
  ops::Kernels& kernels = whole.kernels;
  const ExpertParameters own(*this);
  const bool is_transposed = own.projection.transposed;
  if (own.bias.grad) kernels.grouped_outer_product(groups, bias_scales, grad_out, own.bias.grad, grad_write, 1);
  if (own.weight.grad) {
    kernels.grouped_outer_product(groups, is_transposed ? in : grad_out, is_transposed ? grad_out : in, own.weight.grad,
                                  grad_write, 1);
  }
  ops::GroupedMatmul call{.groups = groups,
                          .in = grad_out,
                          .weights = {own.weight.weight, is_transposed},
                          .out = grad_in,
                          .int8 = whole.int8 && !own.projection.trains_weight};
  if (!own.a.weight) return kernels.grouped_matmul(call);

  const float scale = whole.plan.lora_scale;
  const Matrix grad_low_rank = whole.memory.grad_low_rank.shaped(in.rows, whole.plan.ranks);
  kernels.grouped_matmul({groups, grad_out, own.b.weight, grad_low_rank, Write::kOverwrite, scale});
  if (own.a.grad) {
    const Matrix seen = input_of_adapter(*this, in);
    kernels.grouped_outer_product(groups, grad_out, make_low_rank(*this, seen, own), own.b.grad, grad_write, scale);
    kernels.grouped_outer_product(groups, grad_low_rank, seen, own.a.grad, grad_write, 1);
  }
  if (!drops_inputs(*this)) {
    call.thin = grad_low_rank;
    call.thin_weights = own.a.weight;
    return kernels.grouped_matmul(call);
  }
  const Matrix grad_kept = whole.memory.dropped.shaped(in.rows, in.cols);
  kernels.grouped_matmul(call);
  kernels.grouped_matmul({groups, grad_low_rank, own.a.weight, grad_kept});
  kernels.dropout(grad_kept, draw_of(*this), whole.plan.dropout, grad_in, Write::kAdd);
}

void GroupedLinear::add_gradient_of_bias_scales(const Matrix& grad_out, const Matrix& grad_scales) const {
  whole.kernels.grouped_matmul(
      {groups, grad_out, transposed(ExpertParameters(*this).bias.weight), grad_scales, Write::kAdd});
}

}  // namespace shardtune::model
