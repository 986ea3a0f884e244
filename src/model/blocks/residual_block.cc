#include "model/blocks/residual_block.h"

namespace shardtune::model {

using ops::Matrix;
using ops::Write;

ResidualBlock::ResidualBlock(int64_t hidden, const Residual& residual, Input input)
    : is_projected_(input == Input::kProjected),
      scale_(residual.scale),
      before_(declare_norm(residual.before)),
      after_(declare_norm(residual.after)) {
  using enum Buffer::Use;
  using enum Buffer::Type;
  input_ = reserve(is_projected_ ? kTileScratch : kScratch, hidden, before_ ? kCompute : kRounded);
  if (after_ || scale_ != 1) addend_ = reserve(kScratch, hidden, kFp32);
  if (after_) {
    output_ = reserve(kSaved, hidden, kFp32);
    grad_output_ = reserve(kBackwardScratch, hidden, kFp32);
  }
  grad_rounded_ = reserve(kBackwardScratch, hidden, kRounded);
  grad_input_ = reserve(is_projected_ ? kBackwardTileScratch : kBackwardScratch, hidden, kFp32);
}

Matrix ResidualBlock::branch_input(const BlockCall& call) const {
  const Matrix input = call.buffer(input_);
  if (!input) return call.in;
  before_ ? call.norm(before_).forward(call.in, input) : call.kernels().copy(call.in, input);
  return input;
}

void ResidualBlock::project_input(const BlockCall& call, LinearId id, const Matrix& out) const {
  call.for_each_tile([&](const BlockCall& tile, int64_t first) {
    tile.linear(id).forward(branch_input(tile), out.row_range(first, tile.tokens), Write::kOverwrite);
  });
}

// Here `grad_in` is the stream's own gradient, which each tile adds to.
void ResidualBlock::input_backward(const BlockCall& call, LinearId id, const Matrix& grad_out,
                                   const Matrix& grad_in) const {
  call.for_each_tile([&](const BlockCall& tile, int64_t first) {
    const Linear linear = tile.linear(id);
    const Matrix grad_input = grad_in ? tile.buffer(grad_input_) : Matrix();
    linear.backward(linear.plan.trained ? branch_input(tile) : Matrix(), grad_out.row_range(first, tile.tokens),
                    grad_input, tile.grad_write);
    if (grad_in) add_to_stream_gradient(tile, grad_input, grad_in.row_range(first, tile.tokens));
  });
}

void ResidualBlock::forward(const BlockCall& call, const Matrix& out) const {
  if (out && call.wanted.rows) {
    call.gather_wanted(call.in, out);
  } else if (out && out.data != call.in.data) {
    call.kernels().copy(call.in, out);
  }
  // Most often the branch's last matmul can add straight to the stream.
  if (!addend_) return branch(call, out, Write::kAdd);

  const BlockCall narrow = call.narrowed();
  const Matrix addend = out ? narrow.buffer(addend_) : Matrix();
  branch(call, after_ ? narrow.buffer(output_) : addend, Write::kOverwrite);
  if (!out) return;
  if (after_) call.norm(after_).forward(narrow.buffer(output_), addend);
  scale_ == 1 ? call.kernels().copy(addend, out, Write::kAdd)
              : scale_values(call.kernels(), addend, scale_, out, Write::kAdd);
}

// From the stream's gradient to that of the branch's output, in the compute type.
Matrix ResidualBlock::branch_gradient(const BlockCall& narrow, const Matrix& grad) const {
  Matrix result = grad;
  if (scale_ != 1) {
    result = narrow.buffer(addend_);
    scale_values(narrow.kernels(), grad, scale_, result);
  }
  if (after_) {
    const Matrix grad_output = narrow.buffer(grad_output_);
    narrow.kernels().zero(grad_output);
    narrow.norm(after_).backward(narrow.buffer(output_), result, grad_output, narrow.grad_write);
    result = grad_output;
  }
  const Matrix rounded = narrow.buffer(grad_rounded_);
  if (!rounded) return result;
  narrow.kernels().copy(result, rounded);
  return rounded;
}

void ResidualBlock::add_to_stream_gradient(const BlockCall& call, const Matrix& grad_input, const Matrix& grad) const {
  before_ ? call.norm(before_).backward(call.in, grad_input, grad, call.grad_write)
          : call.kernels().copy(grad_input, grad, Write::kAdd);
}

void ResidualBlock::backward(const BlockCall& call, const StreamGradients& grads) const {
  const bool needs_grad_input = grads.is_wanted || (before_ && call.norm(before_).is_trained());
  // The skip connection's part is in `grads.in` already, unless the stream was narrowed.
  if (needs_grad_input && call.wanted.rows) call.spread_wanted(grads.out, grads.in);
  const Matrix grad_out = branch_gradient(call.narrowed(), grads.out);
  if (!needs_grad_input) return branch_backward(call, grad_out, {});
  if (is_projected_) return branch_backward(call, grad_out, grads.in);
  branch_backward(call, grad_out, call.buffer(grad_input_));
  add_to_stream_gradient(call, call.buffer(grad_input_), grads.in);
}

}  // namespace shardtune::model
