#include "model/blocks/mixer.h"

namespace shardtune::model {

using ops::Matrix;

void Mixer::declare_output(const Module& out) {
  out_ = declare_linear({out});
  wanted_ = reserve(Buffer::Use::kTileScratch, out.inputs());
  grad_wanted_ = reserve(Buffer::Use::kBackwardTileScratch, out.inputs());
  grad_mixed_ = reserve(Buffer::Use::kBackwardScratch, out.inputs());
}

void Mixer::branch(const BlockCall& call, const Matrix& out, ops::Write write) const {
  mix(call);
  const Matrix values = mixed(call);
  if (!call.wanted.rows) return call.linear(out_).forward(values, out, write);
  call.narrowed().for_each_tile([&](const BlockCall& tile, int64_t first) {
    const Matrix rows = call.wanted.rows.row_range(first, tile.tokens);
    call.kernels().gather_rows(values, call.wanted.first, rows, tile.buffer(wanted_));
    tile.linear(out_).forward(tile.buffer(wanted_), out.row_range(first, tile.tokens), write);
  });
}

void Mixer::branch_backward(const BlockCall& call, const Matrix& grad_out, const Matrix& grad_in) const {
  const Matrix values = mixed(call);
  const Matrix grad_mixed = call.buffer(grad_mixed_);
  if (call.wanted.rows) {
    call.kernels().zero(grad_mixed);
    call.narrowed().for_each_tile([&](const BlockCall& tile, int64_t first) {
      const Matrix rows = call.wanted.rows.row_range(first, tile.tokens);
      const Linear out = tile.linear(out_);
      if (out.plan.trained) call.kernels().gather_rows(values, call.wanted.first, rows, tile.buffer(wanted_));
      out.backward(tile.buffer(wanted_), grad_out.row_range(first, tile.tokens), tile.buffer(grad_wanted_),
                   tile.grad_write);
      call.kernels().scatter_add_rows(tile.buffer(grad_wanted_), rows, call.wanted.first, grad_mixed);
    });
  } else {
    call.linear(out_).backward(values, grad_out, grad_mixed, call.grad_write);
  }
  mix_backward(call, grad_mixed, grad_in);
}

uint32_t Mixer::own_site(const BlockCall& call) const {
  return call.plan->linears[out_.index].projections.front().site | 1U << 31;
}

}  // namespace shardtune::model
