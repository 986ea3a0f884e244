#include "ops/portable/portable_kernels.h"

#include <ATen/Parallel.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/mul.h>

#include "base/quantity.h"
#include "ops/int8.h"
#include "ops/torch_backend.h"

namespace shardtune::ops {
namespace portable {
namespace {

struct RoundedRows {
  // What they are worth, as [rows, depth].
  at::Tensor values(int64_t depth) const { return codes.mul(scales).flatten(1).narrow(1, 0, depth); }

  at::Tensor codes;   // [rows, blocks, int8::kBlock]
  at::Tensor scales;  // [rows, blocks, 1]
};

// From magnitudes [rows, blocks, int8::kBlock], the larger norm of each block's two halves.
at::Tensor larger_norms(const at::Tensor& magnitudes) {
  at::Tensor squares = magnitudes.mul(magnitudes);
  for (int64_t half = int8::kBlock / 2; half >= 4; half /= 2)
    squares = squares.narrow(2, 0, half).add(squares.narrow(2, half, half));
  // In double the root is rounded correctly, whichever library takes it.
  return squares.unflatten(2, {2, 2}).sum(3).amax(2).to(at::kDouble).sqrt_().to(at::kFloat);
}

// The magnitudes of so many `neighbours` are added up before the largest is found.
RoundedRows rounded_in_blocks(const at::Tensor& rows, int64_t neighbours, float norm_limit) {
  const int64_t depth = rows.size(1);
  const at::Tensor padded = at::constant_pad_nd(rows, {0, round_up(depth, int8::kBlock) - depth}).contiguous();
  const at::Tensor blocks = padded.unflatten(1, {-1, int8::kBlock});
  const at::Tensor magnitudes =
      blocks.view(at::kInt).bitwise_and(int8::kMagnitudeBits).view(at::kFloat).clamp_min(int8::kLeastMagnitude);
  const at::Tensor largest = magnitudes.unflatten(2, {-1, neighbours}).sum(3).amax(2).clamp_min(int8::kLeastExtent);
  const at::Tensor by_norm = larger_norms(magnitudes).mul_(int8::kLimit / norm_limit);
  const at::Tensor extents = largest.maximum(by_norm).unsqueeze(2);
  return {blocks.mul(extents.new_full({1}, int8::kLimit).div(extents)).round_(), extents.div(int8::kLimit)};
}

at::Tensor rounded_as_activations(const at::Tensor& rows) {
  return rounded_in_blocks(rows, 1, int8::kActivationNorm).values(rows.size(1));
}
RoundedRows rounded_as_weights(const at::Tensor& columns) { return rounded_in_blocks(columns, 2, int8::kWeightNorm); }

// Views of a weight that is rounded ahead. Each block is its codes and then its scale.
RoundedRows kept_in(const at::Tensor& words) {
  const at::Tensor blocks = words.unflatten(1, {-1, int8::kKeptBlockWords});
  return {blocks.narrow(2, 0, int8::kBlock / 4).view(at::kChar),
          blocks.narrow(2, int8::kBlock / 4, 1).view(at::kFloat)};
}

// Each token's row of `table`, and whether it really is there. Masking, unlike selecting, never waits for a device.
// The absent are spread over all rows, since additions to one row queue up.
std::pair<at::Tensor, at::Tensor> find_rows(const at::Tensor& ids, int64_t first_id, const Matrix& table) {
  const at::Tensor wanted = ids.to(at::kLong).sub_(first_id);
  const at::Tensor rows = wanted.remainder(table.rows);
  return {rows.squeeze(1), rows.eq(wanted)};
}

}  // namespace

void PortableKernels::store(const at::Tensor& values, const Matrix& out, Write write) const {
  if (write == Write::kAdd) {
    view_(out).add_(values);
  } else {
    view_(out).copy_(values);
  }
}

at::Tensor PortableKernels::factor(const Operand& operand) const {
  return operand.transposed ? view_(operand.matrix).t() : view_(operand.matrix);
}

void PortableKernels::zero(Matrix out) {
  if (out.size() > 0) view_(out).zero_();
}

void PortableKernels::copy(Matrix in, Matrix out, Write write) {
  if (out.size() > 0) store(view_(in), out, write);
}

void PortableKernels::transpose(Matrix in, Matrix out) {
  if (out.size() > 0) view_(out).copy_(view_(in).t());
}

void PortableKernels::sum(std::span<const Matrix> vectors, float scale, Matrix out, Write write) {
  if (out.size() == 0) return;
  const at::Tensor total = view_(vectors.front()).to(at::kFloat, /*non_blocking=*/false, /*copy=*/true);
  for (const Matrix& vector : vectors.subspan(1)) total.add_(view_(vector));
  store(total.mul_(scale), out, write);
}

void PortableKernels::scale_rows(Matrix in, Matrix scales, Matrix out, Write write) {
  if (out.size() == 0) return;
  at::Tensor result = view_(out);
  if (write == Write::kAdd) {
    result.addcmul_(view_(in), view_(scales));
  } else {
    at::mul_out(result, view_(in), view_(scales));
  }
}

// ATen broadcasts either way.
void PortableKernels::scale_columns(Matrix in, Matrix scales, Matrix out, Write write) {
  scale_rows(in, scales, out, write);
}

void PortableKernels::gather_rows(Matrix table, int64_t first_id, Matrix ids, Matrix out) {
  if (ids.rows == 0) return;
  const auto [rows, present] = find_rows(view_(ids), first_id, table);
  view_(out).copy_(view_(table).index_select(0, rows).to(scalar_type(out.type)).where(present, view_(out)));
}

void PortableKernels::scatter_add_rows(Matrix in, Matrix ids, int64_t first_id, Matrix table) {
  if (ids.rows == 0) return;
  const auto [rows, present] = find_rows(view_(ids), first_id, table);
  view_(table).index_add_(0, rows, view_(in).to(scalar_type(table.type)).masked_fill(present.logical_not(), 0));
}

void PortableKernels::matmul(Operand a, Operand b, Matrix out, Write write, float scale) {
  const at::Tensor left = factor(a);
  const at::Tensor right = factor(b).to(left.scalar_type());
  if (out.type == a.matrix.type) {
    view_(out).addmm_(left, right, write == Write::kAdd ? 1 : 0, scale);
  } else {
    // ATen would round the matmul to bf16 first.
    view_(out).addmm_(left.to(at::kFloat), right.to(at::kFloat), write == Write::kAdd ? 1 : 0, scale);
  }
}

void PortableKernels::multiply_by_weight(const WeightMatmul& call) {
  if (call.out.size() == 0) return;
  if (call.int8) {
    const at::Tensor weight = view_.fp32(call.weight.matrix);
    view_(call.out).addmm_(rounded_as_activations(view_(call.in)),
                           rounded_as_weights(call.weight.transposed ? weight : weight.t()).values(call.in.cols).t(),
                           call.write == Write::kAdd ? 1 : 0);
  } else {
    matmul(call.in, call.weight, call.out, call.write, 1);
  }
  for (const ThinMatmul& thin : call.additions) matmul(thin.a, thin.b, thin.part_of(call.out), Write::kAdd, thin.scale);
}

void PortableKernels::round_to_int8(Operand weight, Matrix words) {
  const RoundedRows rounded = rounded_as_weights(factor(weight).t().to(at::kFloat));
  const RoundedRows kept = kept_in(view_(words.top(weight.cols())));
  kept.codes.copy_(rounded.codes);
  kept.scales.copy_(rounded.scales);
}

void PortableKernels::multiply_by_int8(const WeightMatmul& call, Matrix words) {
  if (call.out.size() == 0) return;
  const at::Tensor weight = kept_in(view_(words.top(call.out.cols))).values(call.in.cols);
  view_(call.out).addmm_(rounded_as_activations(view_(call.in)), weight.t(), call.write == Write::kAdd ? 1 : 0);
  for (const ThinMatmul& thin : call.additions) matmul(thin.a, thin.b, thin.part_of(call.out), Write::kAdd, thin.scale);
}

}  // namespace portable

namespace torch_backend {

std::unique_ptr<Kernels> make_portable_kernels() {
  return std::make_unique<portable::PortableKernels>(portable::TensorViewer{at::kCPU});
}

void set_threads(int count) { at::set_num_threads(count); }

// ATen would otherwise apply the process's count to this thread at its first parallel loop.
void settle_this_thread() { at::get_num_threads(); }

const Table shardtune_ops_backend = {make_portable_kernels, make_gpu_kernels, start_gpu, set_threads,
                                     settle_this_thread};

}  // namespace torch_backend
}  // namespace shardtune::ops
