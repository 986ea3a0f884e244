#include "model/experts/grouped_linear.h"

#include <algorithm>

#include "model/blocks/lent_weight.h"

namespace shardtune::model {
namespace {

using ops::Matrix;
using ops::Write;

// Some of the `experts` whose matrices are in `all`.
unit::ParameterView experts_of(const unit::ParameterView& all, int64_t experts, int64_t first, int64_t count) {
  const auto part = [&](const Matrix& stack) {
    const int64_t height = stack.rows / experts;
    return stack.row_range(first * height, count * height);
  };
  return {part(all.weight), part(all.grad), {part(all.coded.words), all.coded.code}, part(all.int8)};
}

// The matrices of the experts at hand, one below the other.
struct ExpertParameters {
  explicit ExpertParameters(const GroupedLinear& linear) : projection(linear.whole.plan.projections.front()) {
    const auto view_of = [&](Slot slot) {
      if (slot == kAbsent) return unit::ParameterView();
      return experts_of(linear.whole.view.parameters[slot], linear.whole.plan.experts, linear.first_expert,
                        linear.groups.count());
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

// Calls body(first, count) for each run of neighbours that have rows.
template <typename Body>
void for_each_chosen_run(const ops::RowGroups& groups, const Body& body) {
  for (int64_t first = 0, end = 0; first < groups.count(); first = ++end) {
    while (end < groups.count() && groups.starts[end + 1] > groups.starts[end]) ++end;
    if (end > first) body(first, end - first);
  }
}

void fetch_chosen(const GroupedLinear& linear, const ExpertParameters& own) {
  const int64_t height = own.weight.weight.rows / linear.groups.count();
  for_each_chosen_run(linear.groups, [&](int64_t first, int64_t count) {
    linear.whole.view.fetch_rows(own.projection.weight, (linear.first_expert + first) * height, count * height);
  });
}

// Whether each expert is best multiplied by alone, from the form in which a round of sampling lends it.
bool reads_lent_forms(const ops::GroupedMatmul& call, const unit::ParameterView& lent) {
  if (call.int8 && lent.int8) return true;
  if (!lent.coded || !ops::can_read_nf4({call.in, call.weights, call.out, call.write, call.int8}, lent.coded))
    return false;
  const auto has_many = [](int64_t start, int64_t end) { return end - start > ops::kMostRowsOnCodes; };
  return std::ranges::adjacent_find(call.groups.starts, has_many) == call.groups.starts.end();
}

void multiply_by_experts(ops::Kernels& kernels, const ops::GroupedMatmul& call, const unit::ParameterView& lent) {
  const ops::RowGroups& groups = call.groups;
  if (!reads_lent_forms(call, lent)) {
    for_each_chosen_run(groups, [&](int64_t first, int64_t count) {
      decoded(kernels, experts_of(lent, groups.count(), first, count));
    });
    return kernels.grouped_matmul(call);
  }
  for (int64_t expert = 0; expert < groups.count(); ++expert) {
    const Matrix out = groups.rows_of(call.out, expert);
    if (out.rows == 0) continue;
    const ops::ThinMatmul addition{groups.rows_of(call.thin, expert), groups.factor_of(call.thin_weights, expert), 0,
                                   call.thin_scale};
    multiply_by_lent(kernels,
                     {groups.rows_of(call.in, expert), groups.factor_of(call.weights, expert), out, call.write,
                      call.int8, std::span(&addition, call.thin ? 1 : 0)},
                     experts_of(lent, groups.count(), expert, 1));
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
                          .int8 = whole.int8};
  if (own.a.weight) {
    call.thin = make_low_rank(*this, input_of_adapter(*this, in), own);
    call.thin_weights = transposed(own.b.weight);
    call.thin_scale = whole.plan.lora_scale;
  }
  multiply_by_experts(whole.kernels, call, own.weight);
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
                          .int8 = whole.int8};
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
