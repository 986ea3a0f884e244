#pragma once

#include "model/block_call.h"

namespace shardtune::model {

// Adds to each token the row of a table [positions, hidden] that its position names.
class LearnedPositions final : public Block {
 public:
  LearnedPositions(Name name, int64_t positions, int64_t hidden)
      : positions_(positions),
        table_(declare_weight(Module{std::move(name), {positions, hidden}})),
        rows_(reserve(Buffer::Use::kScratch, hidden, Buffer::Type::kFp32)) {}

  int64_t position_limit() const override { return positions_; }

  void forward(const BlockCall& call, const ops::Matrix& out) const override {
    if (!out) return;
    for (const ops::Segment& segment : call.segments) expect(segment.keys <= positions_, "a row for each position");
    const ops::Matrix rows = call.buffer(rows_);
    call.kernels().gather_rows(call.weight(table_).weight, 0, call.positions, rows);
    if (out.data != call.in.data) call.kernels().copy(call.in, out);
    call.kernels().copy(rows, out, ops::Write::kAdd);
  }

  // The stream's gradient passes through as it is.
  void backward(const BlockCall& call, const StreamGradients& grads) const override {
    const ops::Matrix& grad_table = call.weight(table_).grad;
    if (!grad_table) return;
    if (call.grad_write == ops::Write::kOverwrite) call.kernels().zero(grad_table);
    call.kernels().scatter_add_rows(grads.out, call.positions, 0, grad_table);
  }

 private:
  int64_t positions_;
  WeightId table_;
  BufferId rows_;
};

}  // namespace shardtune::model
