#include "model/blocks/short_convolution.h"

#include "ops/trees.h"

namespace shardtune::model {
namespace {

using ops::Matrix;

constexpr ops::Gate kProduct = ops::Gate::kIdentity;

Matrix third_of(const Matrix& all, int64_t index) { return all.col_range(index * all.cols / 3, all.cols / 3); }

}  // namespace

Module convolution_module(Name name, int64_t channels, int64_t taps, bool has_bias) {
  return {.name = std::move(name), .shape = {channels, 1, taps}, .has_bias = has_bias, .keeps_fp32 = true};
}

ConvolutionPart::ConvolutionPart(Block& block, const Module& module, bool silu)
    : weight_(block.declare_weight(module)),
      last_inputs_(block.reserve(Buffer::Use::kTextState, module.shape.front() * (module.shape.back() - 1),
                                 Buffer::Type::kFp32)),
      channels_(module.shape.front()),
      silu_(silu) {}

// The input and both gradients in fp32. In bf16 that leaves room for the sums.
int64_t ConvolutionPart::unfolding_bytes(int64_t tokens) const {
  return 3 * ops::most_unfolded_to_convolve(tokens) * channels_ * bytes_of(ops::DType::kF32);
}

void ConvolutionPart::forward(const BlockCall& call, const Matrix& in, const Matrix& out) const {
  call.kernels().convolution(kernel_call(call, in, out));
}

void ConvolutionPart::backward(const BlockCall& call, const Matrix& in, const Matrix& grad_out,
                               const Matrix& grad_in) const {
  call.kernels().convolution_backward(
      kernel_call(call, in, {}),
      {grad_out, grad_in, call.gradient_to_add_to(call.weight(weight_)), call.gradient_to_add_to(call.bias(weight_))});
}

ops::Convolution ConvolutionPart::kernel_call(const BlockCall& call, const Matrix& in, const Matrix& out) const {
  return {
      in, call.weight(weight_).weight, call.bias(weight_).weight, out, silu_, call.segments, call.buffer(last_inputs_)};
}

ShortConvolution::ShortConvolution(const Residual& residual, const Module& in, const Module& convolution,
                                   const Module& out)
    : Mixer(out.outputs(), residual), in_(declare_linear({in})), convolution_(*this, convolution, /*silu=*/false) {
  using enum Buffer::Use;
  declare_output(out);
  projected_ = reserve(kSaved, in.outputs());
  product_ = reserve(kSaved, out.inputs());
  convolved_ = reserve(kSaved, out.inputs());
  gated_ = reserve(kScratch, out.inputs());
  grad_projected_ = reserve(kBackwardScratch, in.outputs());
}

Cost ShortConvolution::cost(int64_t tokens) const {
  return {.gpu_scratch_for_branches = convolution_.unfolding_bytes(tokens)};
}

void ShortConvolution::mix(const BlockCall& call) const {
  const Matrix projected = call.buffer(projected_);
  project_input(call, in_, projected);
  call.kernels().gate({third_of(projected, 0), third_of(projected, 2)}, call.buffer(product_), kProduct);
  convolution_.forward(call, call.buffer(product_), call.buffer(convolved_));
}

Matrix ShortConvolution::mixed(const BlockCall& call) const {
  call.kernels().gate({third_of(call.buffer(projected_), 1), call.buffer(convolved_)}, call.buffer(gated_), kProduct);
  return call.buffer(gated_);
}

void ShortConvolution::mix_backward(const BlockCall& call, const Matrix& grad_mixed, const Matrix& grad_in) const {
  const Matrix projected = call.buffer(projected_);
  const Matrix grad = call.buffer(grad_projected_);
  const Matrix grad_product = call.buffer(gated_);
  call.kernels().gate_backward({third_of(projected, 1), call.buffer(convolved_)}, grad_mixed,
                               {third_of(grad, 1), grad_mixed}, kProduct);
  convolution_.backward(call, call.buffer(product_), grad_mixed, grad_product);
  call.kernels().gate_backward({third_of(projected, 0), third_of(projected, 2)}, grad_product,
                               {third_of(grad, 0), third_of(grad, 2)}, kProduct);
  input_backward(call, in_, grad, grad_in);
}

}  // namespace shardtune::model
