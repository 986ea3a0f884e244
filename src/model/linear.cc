#include "model/linear.h"

#include <utility>

namespace shardtune::model {
namespace {

using ops::Matrix;
using ops::transposed;
using ops::Write;

// Calls body(parameter, first_column) for the `which` parameter of each projection, taking those that follow each
// other in memory as one. Their outputs are side by side from column 0.
template <typename Body>
void for_each_stack(const Linear& linear, Slot Projection::* which, const Body& body) {
  unit::ParameterView stack;
  int64_t first_column = 0;
  for (const Projection& projection : linear.plan.projections) {
    if (projection.*which == kAbsent) continue;
    const unit::ParameterView& next = linear.view.parameters[projection.*which];
    if (stack.weight) {
      const std::optional<Matrix> weight = stacked(stack.weight, next.weight);
      const std::optional<Matrix> grad = stack.grad || next.grad ? stacked(stack.grad, next.grad) : Matrix();
      if (weight && grad) {
        stack = {*weight, *grad};
        continue;
      }
      body(stack, first_column);
      first_column += stack.weight.rows;
    }
    stack = next;
  }
  if (stack.weight) body(stack, first_column);
}

Matrix outputs_of(const Projection& projection, const Matrix& all) {
  return all.col_range(projection.first_output, projection.outputs);
}

}  // namespace

void Linear::forward(const Matrix& in, const Matrix& low_rank, const Matrix& out, Write write) const {
  for_each_stack(*this, &Projection::lora_a, [&](const unit::ParameterView& a, int64_t column) {
    kernels.matmul(in, transposed(a.weight), low_rank.col_range(column, a.weight.rows));
  });
  if (!out) return;

  for_each_stack(*this, &Projection::weight, [&](const unit::ParameterView& w, int64_t column) {
    additions.clear();
    for (const Projection& projection : plan.projections) {
      const int64_t first = projection.first_output - column;
      if (projection.lora_b == kAbsent || first < 0 || first >= w.weight.rows) continue;
      const Matrix& b = view.parameters[projection.lora_b].weight;
      additions.push_back({low_rank.col_range(projection.first_rank, b.cols), transposed(b), first, plan.lora_scale});
    }
    kernels.multiply_by_weight(
        {in, transposed(w.weight), out.col_range(column, w.weight.rows), write, int8, additions});
  });
  for (const Projection& projection : plan.projections) {
    if (projection.bias == kAbsent) continue;
    kernels.matmul(ones, view.parameters[projection.bias].weight, outputs_of(projection, out), Write::kAdd);
  }
}

void Linear::backward(const Matrix& in, const Matrix& low_rank, const Matrix& grad_out, const Matrix& grad_low_rank,
                      const Matrix& grad_in, Write grad_write) const {
  for (const Projection& projection : plan.projections) {
    const Matrix grad = outputs_of(projection, grad_out);
    if (projection.bias != kAbsent && view.parameters[projection.bias].grad) {
      kernels.matmul(transposed(ones), grad, view.parameters[projection.bias].grad, grad_write);
    }
    if (projection.lora_b != kAbsent) {
      const unit::ParameterView& b = view.parameters[projection.lora_b];
      const int64_t rank = b.weight.cols;
      kernels.matmul(grad, b.weight, grad_low_rank.col_range(projection.first_rank, rank), Write::kOverwrite,
                     plan.lora_scale);
      kernels.matmul(transposed(grad), low_rank.col_range(projection.first_rank, rank), b.grad, grad_write,
                     plan.lora_scale);
    }
  }

  additions.clear();
  for_each_stack(*this, &Projection::lora_a, [&](const unit::ParameterView& a, int64_t column) {
    const Matrix grad = grad_low_rank.col_range(column, a.weight.rows);
    if (a.grad) kernels.matmul(transposed(grad), in, a.grad, grad_write);
    additions.push_back({grad, a.weight});
  });
  Write write = Write::kOverwrite;
  for_each_stack(*this, &Projection::weight, [&](const unit::ParameterView& w, int64_t column) {
    const Matrix grad = grad_out.col_range(column, w.weight.rows);
    if (w.grad) kernels.matmul(transposed(grad), in, w.grad, grad_write);
    if (grad_in)
      kernels.multiply_by_weight({grad, w.weight, grad_in, std::exchange(write, Write::kAdd), int8, additions});
    additions.clear();
  });
}

}  // namespace shardtune::model
