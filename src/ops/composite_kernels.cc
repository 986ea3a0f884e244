// The kernels that are made of other kernels. A GPU has forms of them with fewer launches.
#include "ops/kernels.h"

namespace shardtune::ops {
namespace {

// A contiguous matrix of heads, with a row for each head.
Matrix head_by_head(const HeadsNorm& call, const Matrix& heads) {
  return heads.shaped(heads.size() / call.weight.cols, call.weight.cols);
}

}  // namespace

void Kernels::multiply_by_codes(const WeightMatmul& call, const CodedWeight& weight) {
  dequantise(weight.code, weight.words, call.weight.matrix.shaped(weight.words.rows, kBlockElements));
  multiply_by_weight(call);
}

void Kernels::dropped_matmul(const DroppedMatmul& call) {
  const Matrix dropped = call.room.shaped(call.low_rank.rows, call.a.cols);
  for (int64_t first = 0; const uint32_t site : call.sites) {
    dropout(call.in, {call.keys, site}, call.rate, dropped, Write::kOverwrite);
    matmul(dropped, transposed(call.a.row_range(first, call.rank())), call.low_rank.col_range(first, call.rank()));
    first += call.rank();
  }
}

void Kernels::dropped_matmul_backward(const DroppedMatmul& call, Matrix grad_a, Write write, Matrix grad_in) {
  const Matrix dropped = call.room.shaped(call.low_rank.rows, call.a.cols);
  for (int64_t first = 0; const uint32_t site : call.sites) {
    const Matrix grad = call.low_rank.col_range(first, call.rank());
    if (grad_a) {
      dropout(call.in, {call.keys, site}, call.rate, dropped, Write::kOverwrite);
      matmul(transposed(grad), dropped, grad_a.row_range(first, call.rank()), write);
    }
    if (grad_in) {
      matmul(grad, call.a.row_range(first, call.rank()), dropped);
      dropout(dropped, {call.keys, site}, call.rate, grad_in, Write::kAdd);
    }
    first += call.rank();
  }
}

// Once copied out from between the other columns, the heads can be taken as rows.
void Kernels::norm_heads(const HeadsNorm& call) {
  copy(call.heads, call.before);
  const Matrix in = head_by_head(call, call.before);
  const Matrix out = head_by_head(call, call.room);
  call.bias ? layer_norm(in, call.weight, call.bias, call.eps, out) : rms_norm(in, call.weight, call.eps, out);
  copy(call.room, call.heads);
}

void Kernels::norm_heads_backward(const HeadsNorm& call, Matrix grad_weight, Matrix grad_bias) {
  copy(call.heads, call.room);
  zero(call.backward_room);
  const Matrix in = head_by_head(call, call.before);
  const Matrix grad_out = head_by_head(call, call.room);
  const Matrix grad_in = head_by_head(call, call.backward_room);
  call.bias ? layer_norm_backward(in, call.weight, call.eps, grad_out, grad_in, grad_weight, grad_bias)
            : rms_norm_backward(in, call.weight, call.eps, grad_out, grad_in, grad_weight);
  copy(call.backward_room, call.heads);
}

void Kernels::append_to_cache(Matrix rows, std::span<const Segment> segments, Matrix cache) {
  for (const Segment& segment : segments) {
    copy(rows.row_range(segment.first_query, segment.queries),
         cache.row_range(segment.first_key + segment.keys - segment.queries, segment.queries));
  }
}

}  // namespace shardtune::ops
