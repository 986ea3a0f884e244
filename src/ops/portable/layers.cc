// The arithmetic between a layer's matmuls.
#include <ATen/ops/addcmul.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/native_layer_norm.h>
#include <ATen/ops/native_layer_norm_backward.h>

#include "ops/noise.h"
#include "ops/portable/portable_kernels.h"

namespace shardtune::ops::portable {
namespace {

at::Tensor inverse_rms(const at::Tensor& in, float eps) {
  return in.square().mean(1, /*keepdim=*/true).add_(eps).rsqrt_();
}

}  // namespace

at::Tensor mix(const at::Tensor& words) {
  const auto fold = [](const at::Tensor& x, int bits) { return x.bitwise_xor(x.bitwise_right_shift(bits)); };
  const at::Tensor once = fold(words, 16).mul_(int64_t{noise::kFirstFactor}).bitwise_and_(kWordMask);
  return fold(fold(once, 15).mul_(int64_t{noise::kSecondFactor}).bitwise_and_(kWordMask), 15);
}

at::Tensor draw_uniform(const at::Tensor& keys, uint32_t site, int64_t columns, int64_t first_column) {
  const at::Tensor rows = mix(keys.to(at::kLong).bitwise_and_(kWordMask).bitwise_xor_(int64_t{noise::mix(site)}));
  const at::Tensor spread = at::arange(first_column, first_column + columns, rows.options())
                                .mul_(int64_t{noise::kColumnStride})
                                .bitwise_and_(kWordMask);
  return mix(rows.bitwise_xor(spread)).bitwise_right_shift_(32 - noise::kBits).to(at::kFloat).mul_(0x1p-24);
}

void PortableKernels::rms_norm(Matrix in, Matrix weight, float eps, Matrix out) {
  view_(out).copy_(view_(in).mul(inverse_rms(view_(in), eps)).mul_(view_.fp32(weight)));
}

void PortableKernels::rms_norm_backward(Matrix in, Matrix weight, float eps, Matrix grad_out, Matrix grad_in,
                                        Matrix grad_weight) {
  const at::Tensor scale = inverse_rms(view_(in), eps);
  const at::Tensor normed = view_(in).mul(scale);
  const at::Tensor grad_normed = view_(grad_out).mul(view_.fp32(weight));
  const at::Tensor along = grad_normed.mul(normed).mean(1, /*keepdim=*/true);
  view_(grad_in).add_(grad_normed.sub(normed.mul(along)).mul_(scale));
  if (grad_weight) view_(grad_weight).add_(view_(grad_out).mul(normed).sum(0, /*keepdim=*/true));
}

void PortableKernels::layer_norm(Matrix in, Matrix weight, Matrix bias, float eps, Matrix out) {
  if (out.size() == 0) return;
  view_(out).copy_(std::get<0>(
      at::native_layer_norm(view_(in), {in.cols}, view_.fp32(weight).flatten(), view_.fp32(bias).flatten(), eps)));
}

void PortableKernels::layer_norm_backward(Matrix in, Matrix weight, float eps, Matrix grad_out, Matrix grad_in,
                                          Matrix grad_weight, Matrix grad_bias) {
  if (in.size() == 0) return;
  const bool trained = static_cast<bool>(grad_weight);
  const at::Tensor gains = view_.fp32(weight).flatten();
  const auto [normed, mean, inverse_deviation] = at::native_layer_norm(view_(in), {in.cols}, {}, {}, eps);
  // Of the bias, only the shape is read.
  const auto [of_in, of_weight, of_bias] = at::native_layer_norm_backward(
      view_(grad_out), view_(in), {in.cols}, mean, inverse_deviation, gains, gains, {true, trained, trained});
  view_(grad_in).add_(of_in);
  if (!trained) return;
  view_(grad_weight).add_(of_weight);
  view_(grad_bias).add_(of_bias);
}

void PortableKernels::rope(Matrix heads, Matrix angles, bool inverse, int64_t head_dim) {
  if (heads.size() == 0) return;
  const int64_t half = angles.cols / 2;
  const float direction = inverse ? -1 : 1;
  const at::Tensor cos = view_(angles.col_range(0, half)).unsqueeze(1);
  const at::Tensor sin = view_(angles.col_range(half, half)).unsqueeze(1);
  const at::Tensor by_head = view_(heads).unflatten(1, {-1, head_dim > 0 ? head_dim : angles.cols});
  at::Tensor x = by_head.narrow(2, 0, half);
  at::Tensor y = by_head.narrow(2, half, half);
  // The angles are fp32, and so then are these products.
  const at::Tensor x_cos = x.mul(cos);
  const at::Tensor y_cos = y.mul(cos).addcmul_(x, sin, direction);
  at::addcmul_out(x, x_cos, y, sin, -direction);
  y.copy_(y_cos);
}

void PortableKernels::copy_heads(const HeadParts& in, const HeadParts& out, int64_t heads, int64_t width) {
  if (out.matrix.rows == 0) return;
  const auto by_head = [&](const HeadParts& parts, int64_t count) {  // [rows, count, width]
    return view_(parts.matrix)
        .as_strided({parts.matrix.rows, count, width}, {parts.matrix.stride, parts.pitch, parts.step}, parts.first);
  };
  if (out.pitch == 0) {
    by_head(out, 1).copy_(by_head(in, heads).sum(1, /*keepdim=*/true, at::kFloat));
  } else {
    by_head(out, heads).copy_(by_head(in, heads));
  }
}

void PortableKernels::row_dots(Matrix a, Matrix b, Matrix out) {
  if (out.size() > 0) view_(out).copy_(view_.fp32(a).mul(view_(b)).sum(1, /*keepdim=*/true));
}

void PortableKernels::row_norms(Matrix in, Matrix out) { view_(out).copy_(view_(in).norm(2, {1}, /*keepdim=*/true)); }

void PortableKernels::column_dots(Matrix a, Matrix b, Matrix out, Write write) {
  store(view_.fp32(a).mul(view_(b)).sum(0, /*keepdim=*/true), out, write);
}

void PortableKernels::divide(Matrix a, Matrix b, Matrix out, Write write) {
  store(view_.fp32(a.flat()).div(view_(b.flat())), out.flat(), write);
}

void PortableKernels::dropout(Matrix in, const Draw& draw, float rate, Matrix out, Write write) {
  if (out.size() == 0) return;
  const at::Tensor scales = draw_uniform(view_(draw.keys), draw.site, out.cols).ge_(rate).mul_(1 / (1 - rate));
  store(scales.mul_(view_(in)), out, write);
}

void PortableKernels::add_noise(const Draw& draw, Matrix scales, Matrix out) {
  if (out.size() > 0)
    view_(out).addcmul_(draw_uniform(view_(draw.keys), draw.site, out.cols).mul_(2).sub_(1), view_(scales));
}

}  // namespace shardtune::ops::portable
