#include "model/blocks/mixer.h"

namespace shardtune::model {

using ops::Matrix;

void Mixer::declare_output(const Module& out) {
  out_ = declare_linear({out});
  wanted_ = reserve(Buffer::Use::kScratch, out.inputs());
  grad_mixed_ = reserve(Buffer::Use::kBackwardScratch, out.inputs());
}

void Mixer::branch(const BlockCall& call, const Matrix& out, ops::Write write) const {
  mix(call);
  const BlockCall narrow = call.narrowed();
  Matrix values = mixed(call);
  if (call.wanted.rows) call.gather_wanted(std::exchange(values, narrow.buffer(wanted_)), narrow.buffer(wanted_));
  narrow.linear(out_).forward(values, out, write);
}

void Mixer::branch_backward(const BlockCall& call, const Matrix& grad_out, const Matrix& grad_in) const {
  const BlockCall narrow = call.narrowed();
  const Linear out = narrow.linear(out_);
  const Matrix values = mixed(call);
  const Matrix grad_mixed = call.buffer(grad_mixed_);
  if (call.wanted.rows) {
    // Until it is written, the whole gradient's memory is free to hold the wanted values.
    if (out.plan.trained) call.gather_wanted(values, narrow.buffer(grad_mixed_));
    out.backward(narrow.buffer(grad_mixed_), grad_out, narrow.buffer(wanted_), call.grad_write);
    call.spread_wanted(narrow.buffer(wanted_), grad_mixed);
  } else {
    out.backward(values, grad_out, grad_mixed, call.grad_write);
  }
  mix_backward(call, grad_mixed, grad_in);
}

void Mixer::input_backward(const BlockCall& call, LinearId id, const Matrix& grad_out, const Matrix& grad_in) const {
  const Linear linear = call.linear(id);
  linear.backward(linear.plan.trained ? branch_input(call) : Matrix(), grad_out, grad_in, call.grad_write);
}

uint32_t Mixer::own_site(const BlockCall& call) const {
  return call.plan->linears[out_.index].projections.front().site | 1U << 31;
}

}  // namespace shardtune::model
