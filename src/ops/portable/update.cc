// The gradient norm, the optimizers, and the narrow forms in which weights and their state are kept.
#include <ATen/ops/bucketize.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>

#include "ops/portable/portable_kernels.h"

namespace shardtune::ops::portable {
namespace {

at::Tensor clipped_and_decayed(const at::Tensor& grad, const at::Tensor& weight, float grad_scale, float l2) {
  return l2 == 0 ? grad.mul(grad_scale) : grad.mul(grad_scale).add_(weight.mul(l2));
}

}  // namespace

const at::Tensor& PortableKernels::on_device(std::span<const float> constants) {
  at::Tensor& table = tables_[constants.data()];
  if (table.defined()) return table;
  view_.make_current();
  table = at::empty({std::ssize(constants)}, at::TensorOptions(at::kFloat).device(view_.device));
  Matrix destination = host_matrix(std::span(table.mutable_data_ptr<float>(), constants.size()));
  destination.place = Place::kDevice;
  copy(host_matrix(constants), destination, Write::kOverwrite);
  return table;
}

void PortableKernels::encode_fp8(Matrix blocks, Matrix packed) {
  const at::Tensor values = view_.fp32(blocks);
  // The power of two that brings the block's largest value into [128, 256).
  const at::Tensor exponent = values.abs().amax(1, /*keepdim=*/true).view(at::kInt).bitwise_right_shift(23);
  const at::Tensor scale = exponent.clamp(16, 254).sub_(7).bitwise_left_shift(23).view(at::kFloat);
  view_(packed.col_range(0, kFp8BlockWords - 1)).copy_(values.div(scale).to(at::kFloat8_e4m3fn).view(at::kInt));
  view_(packed.col_range(kFp8BlockWords - 1, 1)).copy_(scale.view(at::kInt));
}

void PortableKernels::decode_fp8(Matrix packed, Matrix blocks) {
  const at::Tensor codes = view_(packed.col_range(0, kFp8BlockWords - 1)).view(at::kFloat8_e4m3fn);
  view_(blocks).copy_(codes.to(at::kFloat).mul_(view_(packed.col_range(kFp8BlockWords - 1, 1)).view(at::kFloat)));
}

void PortableKernels::quantise(Code code, Matrix blocks, Matrix packed) {
  const at::Tensor groups = view_(blocks).unflatten(1, {-1, group_of(code)});
  const at::Tensor magnitudes = groups.abs().amax(2, /*keepdim=*/true).clamp_min_(kLeastMagnitude);
  at::Tensor codes =
      at::bucketize(groups.div(magnitudes), on_device(boundaries_of(code)), /*out_int32=*/true).flatten(1);
  if (code == Code::kNf4) codes = codes.slice(1, 0, kBlockElements, 2).add(codes.slice(1, 1, kBlockElements, 2), 16);
  view_(packed.col_range(0, code_words(code))).view(at::kByte).copy_(codes);
  view_(packed.col_range(code_words(code), magnitudes.size(1))).view(at::kFloat).copy_(magnitudes.squeeze(2));
}

void PortableKernels::dequantise(Code code, Matrix packed, Matrix blocks) {
  const int64_t groups = kBlockElements / group_of(code);
  at::Tensor codes = view_(packed.col_range(0, code_words(code))).view(at::kByte);
  if (bits_of(code) == 4) codes = at::stack({codes.bitwise_and(15), codes.bitwise_right_shift(4)}, 2);
  const at::Tensor levels = on_device(levels_of(code)).index_select(0, codes.to(at::kInt).flatten());
  const at::Tensor words = view_(packed.col_range(code_words(code), scale_words(code)));
  const at::Tensor scales =
      code == Code::kMxfp4 ? on_device(powers_of_two()).index_select(0, words.view(at::kByte).to(at::kInt).flatten())
                           : words.view(at::kFloat);
  view_(blocks).copy_(levels.view({blocks.rows, groups, -1}).mul_(scales.reshape({-1, groups, 1})).flatten(1));
}

void PortableKernels::sum_squares(Matrix values, ExactSum& sum) {
  const Matrix blocks = values.shaped(values.size() / kBlockElements, kBlockElements);
  const at::Tensor sums = view_(blocks).to(at::kDouble).square_().sum(1);
  for (const double term : std::span(sums.const_data_ptr<double>(), blocks.rows)) sum.add(term);
}

void PortableKernels::adamw(const AdamWTile& tile, const AdamWStep& step) {
  const at::Tensor grad = clipped_and_decayed(view_(tile.grad), view_(tile.weight), step.grad_scale, step.l2);
  const at::Tensor mean = view_(tile.mean);
  const at::Tensor mean_square = view_(tile.mean_square);
  mean.add_(grad.sub(mean).mul_(step.one_minus_beta1));
  mean_square.mul_(step.beta2).add_(grad.mul(grad).mul_(step.one_minus_beta2));
  const at::Tensor divisor = mean_square.sqrt().mul_(step.root_correction).add_(step.eps);
  view_(tile.weight).mul_(step.decay).sub_(mean.mul(step.step_size).div_(divisor));
  if (tile.rounded) view_(tile.rounded).copy_(view_(tile.weight));
}

void PortableKernels::sgd(const SgdTile& tile, const SgdStep& step) {
  at::Tensor change = clipped_and_decayed(view_(tile.grad), view_(tile.weight), step.grad_scale, step.l2);
  if (tile.velocity) {
    const at::Tensor velocity = view_(tile.velocity).mul_(step.momentum).add_(change);
    change = step.nesterov ? change.add_(velocity.mul(step.momentum)) : velocity;
  }
  view_(tile.weight).sub_(change.mul(step.rate));
  if (tile.rounded) view_(tile.rounded).copy_(view_(tile.weight));
}

}  // namespace shardtune::ops::portable
