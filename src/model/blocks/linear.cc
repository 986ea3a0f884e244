#include "model/blocks/linear.h"

#include <algorithm>
#include <utility>

#include "model/blocks/lent_weight.h"
#include "model/blocks/norm.h"

namespace shardtune::model {
namespace {

using ops::Matrix;
using ops::transposed;
using ops::Write;

// A weight as the factor that takes [tokens, inputs] to [tokens, outputs], and as the one that takes a gradient back.
ops::Operand forward_factor(const Matrix& weight, bool is_transposed) { return {weight, !is_transposed}; }
ops::Operand backward_factor(const Matrix& weight, bool is_transposed) { return {weight, is_transposed}; }

// Like parameters of several projections that follow each other in memory, as one.
// Its weight is [outputs, inputs], or the reverse if it is `transposed`, and then of one projection alone.
struct Stack : unit::ParameterView {
  int64_t outputs() const { return transposed ? weight.cols : weight.rows; }
  Matrix columns_of(const Matrix& all) const { return all.col_range(first_column, outputs()); }

  int64_t first_column = 0;  // The stacks' outputs are side by side from 0.
  bool trained = false;      // Whether the projections' own weights are.
  bool transposed = false;
};

// Both as one, if `below` follows `above` in each form in which they are lent.
std::optional<unit::ParameterView> stacked_views(const unit::ParameterView& above, const unit::ParameterView& below) {
  const auto both = [](const Matrix& upper, const Matrix& lower) {
    return upper || lower ? stacked(upper, lower) : Matrix();
  };
  const std::optional<Matrix> weight = stacked(above.weight, below.weight);
  const std::optional<Matrix> grad = both(above.grad, below.grad);
  const std::optional<Matrix> words = both(above.coded.words, below.coded.words);
  const std::optional<Matrix> int8 = both(above.int8, below.int8);
  const bool is_padded = above.int8.rows > above.weight.rows;
  if (!weight || !grad || !words || !int8 || is_padded || above.buffer != below.buffer) return std::nullopt;
  // Panels must not cut a stack in two, since that would change the order of sums.
  const Matrix panels = above.panels ? stacked(above.panels, below.panels).value_or(Matrix()) : Matrix();
  return unit::ParameterView{*weight, *grad, {*words, above.coded.code}, *int8, above.buffer, panels};
}

template <typename Body>
void for_each_stack(const Linear& linear, Slot Projection::* which, const Body& body) {
  Stack stack;
  for (const Projection& projection : linear.plan.projections) {
    if (projection.*which == kAbsent) continue;
    const unit::ParameterView& next = linear.view.parameters[projection.*which];
    const bool is_transposed = projection.transposed && which == &Projection::weight;
    if (stack.weight) {
      const std::optional<unit::ParameterView> both = stacked_views(stack, next);
      const bool are_alike = stack.trained == projection.trains_weight && !stack.transposed && !is_transposed;
      if (both && are_alike) {
        stack = {*both, stack.first_column, stack.trained};
        continue;
      }
      body(stack);
    }
    stack = {next, stack.first_column + stack.outputs(), projection.trains_weight, is_transposed};
  }
  if (stack.weight) body(stack);
}

// One adapted module of a group.
struct Adapted {
  Adapted(const Linear& linear, const Projection& of)
      : projection(of),
        weight(linear.view.parameters[of.weight].weight),
        a(linear.view.parameters[of.lora_a]),
        b(linear.view.parameters[of.lora_b]),
        dora(linear.dora.columns(of.first_output, of.outputs)),
        draw{linear.noise_keys, of.site} {}

  Matrix outputs_of(const Matrix& all) const { return all.col_range(projection.first_output, projection.outputs); }
  Matrix ranks_of(const Matrix& all) const { return all.col_range(projection.first_rank, b.weight.cols); }

  const Projection& projection;
  const Matrix& weight;
  const unit::ParameterView& a;
  const unit::ParameterView& b;
  DoraScales dora;
  ops::Draw draw;
};

template <typename Body>
void for_each_adapted(const Linear& linear, const Body& body) {
  for (const Projection& projection : linear.plan.projections) {
    if (projection.lora_a != kAbsent) body(Adapted(linear, projection));
  }
}

bool has_dropout(const Linear& linear) { return linear.plan.dropout > 0 && linear.noise_keys; }

Matrix dropped(const Linear& linear, const Adapted& module, const Matrix& in) {
  const Matrix result = linear.memory.dropped.shaped(in.rows, in.cols);
  linear.kernels.dropout(in, module.draw, linear.plan.dropout, result, Write::kOverwrite);
  return result;
}

// out = gains * in, where a module without an adapter has gains of 1.
void apply_gains(const Linear& linear, const Matrix& in, const Matrix& out, Write write) {
  for (const Projection& projection : linear.plan.projections) {
    const auto part = [&](const Matrix& all) { return all.col_range(projection.first_output, projection.outputs); };
    if (projection.magnitude == kAbsent) {
      linear.kernels.copy(part(in), part(out), write);
    } else {
      linear.kernels.scale_columns(part(in), part(linear.dora.gains), part(out), write);
    }
  }
}

// out = W in + scale B low_rank.
void multiply(const Linear& linear, const Matrix& in, const Matrix& out, Write write) {
  std::vector<ops::ThinMatmul>& additions = linear.memory.additions;
  for_each_stack(linear, &Projection::weight, [&](const Stack& w) {
    additions.clear();
    for_each_adapted(linear, [&](const Adapted& module) {
      const int64_t first = module.projection.first_output - w.first_column;
      if (!linear.adapters || first < 0 || first >= w.outputs()) return;
      additions.push_back(
          {module.ranks_of(linear.low_rank), transposed(module.b.weight), first, linear.plan.lora_scale});
    });
    multiply_by_lent(linear.kernels,
                     {in, forward_factor(w.weight, w.transposed), w.columns_of(out), write, linear.int8, additions,
                      linear.is_decoding},
                     w);
  });
}

// Of the modules whose factors A are in `a`.
ops::DroppedMatmul dropped_matmul_of(const Linear& linear, const Stack& a, const Matrix& in, const Matrix& low_rank) {
  std::vector<uint32_t>& sites = linear.memory.sites;
  sites.clear();
  for_each_adapted(linear, [&](const Adapted& module) {
    const int64_t first = module.projection.first_rank - a.first_column;
    if (first >= 0 && first < a.outputs()) sites.push_back(module.draw.site);
  });
  return {in, a.weight, a.columns_of(low_rank), linear.noise_keys, sites, linear.plan.dropout, linear.memory.dropped};
}

void forward_with_dropout(const Linear& linear, const Matrix& in, const Matrix& out, Write write) {
  for_each_stack(linear, &Projection::lora_a, [&](const Stack& a) {
    linear.kernels.dropped_matmul(dropped_matmul_of(linear, a, in, linear.low_rank));
  });
  if (out) multiply(linear, in, out, write);
}

void dora_forward_with_dropout(const Linear& linear, const Matrix& in, const Matrix& out, Write write) {
  ops::Kernels& kernels = linear.kernels;
  for_each_adapted(linear, [&](const Adapted& module) {
    const Matrix input = dropped(linear, module, in);
    const Matrix low_rank = module.ranks_of(linear.low_rank);
    kernels.matmul(input, transposed(module.a.weight), low_rank);
    const ops::ThinMatmul addition{low_rank, transposed(module.b.weight), 0, linear.plan.lora_scale};
    kernels.multiply_by_weight({input, forward_factor(module.weight, module.projection.transposed),
                                module.outputs_of(linear.unscaled), Write::kOverwrite, linear.int8,
                                std::span(&addition, 1)});
  });
  if (!out) return;
  multiply(linear, in, out, write);
  for_each_adapted(linear, [&](const Adapted& module) {
    kernels.scale_columns(module.outputs_of(linear.unscaled), module.dora.excess, module.outputs_of(out), Write::kAdd);
  });
}

void forward_without_dropout(const Linear& linear, const Matrix& in, const Matrix& out, Write write) {
  for_each_stack(linear, &Projection::lora_a, [&](const Stack& a) {
    linear.kernels.matmul(in, transposed(a.weight), a.columns_of(linear.low_rank));
  });
  if (linear.plan.dora) {
    multiply(linear, in, linear.unscaled, Write::kOverwrite);
    if (out) apply_gains(linear, linear.unscaled, out, write);
  } else if (out) {
    multiply(linear, in, out, write);
  }
}

// Writes the magnitudes' gradients, and returns that of `unscaled`.
Matrix gains_backward(const Linear& linear, const Matrix& grad_out, Write grad_write) {
  for_each_adapted(linear, [&](const Adapted& module) {
    const Matrix& grad = linear.view.parameters[module.projection.magnitude].grad;
    if (!grad) return;
    const Matrix grad_gains = linear.memory.grad_gains.col_range(0, grad.cols);
    linear.kernels.column_dots(module.outputs_of(grad_out), module.outputs_of(linear.unscaled), grad_gains,
                               Write::kOverwrite);
    linear.kernels.divide(grad_gains, module.dora.norms, grad, grad_write);
  });
  const Matrix grad_scaled = linear.memory.grad_scaled.shaped(grad_out.rows, grad_out.cols);
  apply_gains(linear, grad_out, grad_scaled, Write::kOverwrite);
  return grad_scaled;
}

// Writes W's gradients, and grad_in = grad W + the memory's additions.
void weights_backward(const Linear& linear, const Matrix& in, const Matrix& grad, const Matrix& grad_in,
                      Write grad_write, Write write) {
  for_each_stack(linear, &Projection::weight, [&](const Stack& w) {
    if (w.grad && w.transposed) linear.kernels.matmul(transposed(in), w.columns_of(grad), w.grad, grad_write);
    if (w.grad && !w.transposed) linear.kernels.matmul(transposed(w.columns_of(grad)), in, w.grad, grad_write);
    if (grad_in) {
      linear.kernels.multiply_by_weight({w.columns_of(grad), backward_factor(w.weight, w.transposed), grad_in,
                                         std::exchange(write, Write::kAdd), linear.int8, linear.memory.additions});
    }
    linear.memory.additions.clear();
  });
}

// Writes A's gradient, and adds what reaches the input through the module's dropout.
void dora_dropout_backward(const Linear& linear, const Adapted& module, const Matrix& in, const Matrix& grad_out,
                           const Matrix& grad_low_rank, const Matrix& grad_in, Write grad_write) {
  ops::Kernels& kernels = linear.kernels;
  if (module.a.grad) kernels.matmul(transposed(grad_low_rank), dropped(linear, module, in), module.a.grad, grad_write);
  if (!grad_in) return;
  const Matrix grad_dropped = linear.memory.dropped.shaped(grad_in.rows, grad_in.cols);
  const Matrix grad_excess = linear.memory.grad_scaled.shaped(grad_out.rows, module.projection.outputs);
  kernels.scale_columns(module.outputs_of(grad_out), module.dora.excess, grad_excess);
  const ops::ThinMatmul addition{grad_low_rank, module.a.weight};
  kernels.multiply_by_weight({grad_excess, backward_factor(module.weight, module.projection.transposed), grad_dropped,
                              Write::kOverwrite, linear.int8, std::span(&addition, 1)});
  kernels.dropout(grad_dropped, module.draw, linear.plan.dropout, grad_in, Write::kAdd);
}

}  // namespace

LinearMemory::LinearMemory(const Architecture& model, ops::Kernels& kernels, ops::Arena& arena, int64_t tokens,
                           ops::DType compute, bool training)
    : ones(constant_vector(kernels, arena, tokens, compute, 1).shaped(tokens, 1)) {
  if (!training) return;
  int64_t ranks = 0;
  int64_t dropped_inputs = 0;
  int64_t scaled_outputs = 0;
  for (const LinearPlan* linear : model.linears()) {
    ranks = std::max(ranks, linear->ranks);
    if (linear->dropout > 0) dropped_inputs = std::max(dropped_inputs, linear->inputs);
    if (linear->dora) scaled_outputs = std::max(scaled_outputs, linear->outputs);
  }
  grad_low_rank = arena.matrix(tokens, ranks, compute);
  dropped = arena.matrix(tokens, dropped_inputs, compute);
  grad_scaled = arena.matrix(tokens, scaled_outputs, compute);
  grad_gains = arena.matrix(1, scaled_outputs, ops::DType::kF32);
}

void Linear::forward(const Matrix& in, const Matrix& out, Write write) const {
  if (!adapters) {
    if (out) multiply(*this, in, out, write);
  } else if (has_dropout(*this)) {
    (plan.dora ? dora_forward_with_dropout : forward_with_dropout)(*this, in, out, write);
  } else {
    forward_without_dropout(*this, in, out, write);
  }
  for (const Projection& projection : plan.projections) {
    if (!out || projection.bias == kAbsent) continue;
    kernels.matmul(memory.ones.top(in.rows), view.parameters[projection.bias].weight,
                   out.col_range(projection.first_output, projection.outputs), Write::kAdd);
  }
}

void Linear::zero_gradients() const {
  for (const Projection& own : plan.projections) {
    for (const Slot slot : {own.weight, own.bias, own.lora_a, own.lora_b, own.magnitude}) {
      if (slot != kAbsent) kernels.zero(view.parameters[slot].grad);
    }
  }
}

void Linear::backward(const Matrix& in, const Matrix& grad_out, const Matrix& grad_in, Write grad_write,
                      Write in_write) const {
  for (const Projection& projection : plan.projections) {
    if (projection.bias == kAbsent || !view.parameters[projection.bias].grad) continue;
    kernels.matmul(transposed(memory.ones.top(grad_out.rows)),
                   grad_out.col_range(projection.first_output, projection.outputs),
                   view.parameters[projection.bias].grad, grad_write);
  }

  const Matrix grad_unscaled = plan.dora ? gains_backward(*this, grad_out, grad_write) : grad_out;
  const Matrix grad_low_rank = memory.grad_low_rank.shaped(low_rank.rows, low_rank.cols);
  for_each_adapted(*this, [&](const Adapted& module) {
    const Matrix grad = module.outputs_of(grad_unscaled);
    kernels.matmul(grad, module.b.weight, module.ranks_of(grad_low_rank), Write::kOverwrite, plan.lora_scale);
    if (module.b.grad)
      kernels.matmul(transposed(grad), module.ranks_of(low_rank), module.b.grad, grad_write, plan.lora_scale);
  });

  memory.additions.clear();
  if (has_dropout(*this)) {
    weights_backward(*this, in, grad_out, grad_in, grad_write, in_write);
    if (plan.dora) {
      for_each_adapted(*this, [&](const Adapted& module) {
        dora_dropout_backward(*this, module, in, grad_out, module.ranks_of(grad_low_rank), grad_in, grad_write);
      });
    } else {
      for_each_stack(*this, &Projection::lora_a, [&](const Stack& a) {
        kernels.dropped_matmul_backward(dropped_matmul_of(*this, a, in, grad_low_rank), a.grad, grad_write, grad_in);
      });
    }
    return;
  }
  for_each_stack(*this, &Projection::lora_a, [&](const Stack& a) {
    if (a.grad) kernels.matmul(transposed(a.columns_of(grad_low_rank)), in, a.grad, grad_write);
    memory.additions.push_back({a.columns_of(grad_low_rank), a.weight});
  });
  weights_backward(*this, in, grad_unscaled, grad_in, grad_write, in_write);
}

}  // namespace shardtune::model
