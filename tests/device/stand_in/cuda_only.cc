// The conditions are those of ATen's flash_api.cpp, Blas.cpp, layer_norm_kernel.cu and FusedAdamWKernel.cu.
#include "device/stand_in/cuda_only.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <limits>
#include <vector>

namespace shardtune::stand_in {
namespace {

using at::Tensor;
using torch::jit::Stack;

Tensor mixed_matmul(const Stack& in) {
  const Tensor& left = in[0].toTensor();
  const Tensor& right = in[1].toTensor();
  TORCH_CHECK(left.scalar_type() == at::kBFloat16 && right.scalar_type() == at::kBFloat16 &&
              in[2].toScalarType() == at::kFloat);
  return left.to(at::kFloat).mm(right.to(at::kFloat));
}

Stack rms_norm_backward(const Stack& in) {
  const Tensor& grad = in[0].toTensor();
  const Tensor& inverse_rms = in[3].toTensor();
  const Tensor& weight = in[4].toTensor();
  // It reads these two as plain arrays.
  TORCH_CHECK(grad.is_contiguous() && inverse_rms.is_contiguous() && inverse_rms.scalar_type() == at::kFloat);
  TORCH_CHECK(weight.sizes() == in[2].toIntVector() && weight.scalar_type() == grad.scalar_type() &&
              grad.scalar_type() == in[1].toTensor().scalar_type());
  const Tensor normed = in[1].toTensor().mul(inverse_rms);
  const Tensor scaled = grad.mul(weight);
  return {scaled.sub(normed.mul(scaled.mul(normed).mean(1, /*keepdim=*/true))).mul(inverse_rms),
          in[5].toBoolList()[1] ? grad.mul(normed).sum(0) : Tensor()};
}

// Variable-length flash attention, a sequence at a time with all its scores.
class Flash {
 public:
  // `shape` is the arguments from cum_seq_q to is_causal, and `limits` those from scale on.
  Flash(c10::ArrayRef<c10::IValue> heads, c10::ArrayRef<c10::IValue> shape, c10::ArrayRef<c10::IValue> limits)
      : query_(heads[0].toTensor()),
        key_(heads[1].toTensor()),
        value_(heads[2].toTensor()),
        scale_(limits[0].toDouble()),
        keys_before_(limits[1].isNone() ? query_.size(0) : limits[1].toInt()) {
    for (const Tensor& tensor : {query_, key_, value_}) {
      TORCH_CHECK(tensor.dim() == 3 && tensor.scalar_type() == at::kBFloat16 && tensor.stride(2) == 1);
      TORCH_CHECK(tensor.size(2) % 8 == 0 && tensor.size(2) <= 256 && tensor.stride(0) % 8 == 0);
      TORCH_CHECK(reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0);
    }
    const Tensor& starts = shape[0].toTensor();
    TORCH_CHECK(starts.dim() == 1 && starts.scalar_type() == at::kInt && starts.is_contiguous() &&
                starts.equal(shape[1].toTensor()));
    for (int64_t i = 1; i < starts.size(0); ++i) lengths_.push_back(starts[i].item<int>() - starts[i - 1].item<int>());
    TORCH_CHECK(std::ranges::max(lengths_) <= shape[2].toInt() && shape[2] == shape[3] && shape[4].toDouble() == 0 &&
                shape[5].toBool());
  }

  Stack forward() const {
    std::vector<Tensor> outs;
    std::vector<Tensor> sums;
    for (size_t i = 0; i < lengths_.size(); ++i) {
      outs.push_back(scores(i).softmax(2).matmul(part(value_, i)));
      sums.push_back(scores(i).logsumexp(2));
    }
    const at::TensorOptions words(at::kUInt64);
    return {joined(outs, query_), at::cat(sums, 1), at::empty({2}, words), at::empty({}, words), query_.new_empty({0})};
  }

  Stack backward(const Tensor& grad_out, const Tensor& out, const Tensor& log_sum_exp) const {
    TORCH_CHECK(log_sum_exp.is_contiguous() &&
                log_sum_exp.sizes() == at::IntArrayRef({query_.size(1), query_.size(0)}));
    TORCH_CHECK(grad_out.sizes() == query_.sizes() && grad_out.scalar_type() == at::kBFloat16 &&
                out.scalar_type() == at::kBFloat16);
    std::array<std::vector<Tensor>, 3> grads;
    for (size_t i = 0; i < lengths_.size(); ++i) {
      const Tensor probs = scores(i).sub(log_sum_exp.split_with_sizes(lengths_, 1)[i].unsqueeze(2)).exp();
      const Tensor grad = part(grad_out, i);
      const Tensor of_scores =
          grad.matmul(part(value_, i).mT()).sub(grad.mul(part(out, i)).sum(2, /*keepdim=*/true)).mul(probs).mul(scale_);
      grads[0].push_back(of_scores.matmul(part(key_, i)));
      grads[1].push_back(of_scores.mT().matmul(part(query_, i)));
      grads[2].push_back(probs.mT().matmul(grad));
    }
    return {joined(grads[0], query_), joined(grads[1], key_), joined(grads[2], value_)};
  }

 private:
  // One sequence as [query heads, tokens, width].
  Tensor part(const Tensor& all, size_t sequence) const {
    return all.split_with_sizes(lengths_)[sequence]
        .to(at::kFloat)
        .transpose(0, 1)
        .repeat_interleave(query_.size(1) / all.size(1), 0);
  }

  static Tensor joined(const std::vector<Tensor>& parts, const Tensor& like) {
    return at::cat(parts, 1).unflatten(0, {like.size(1), -1}).sum(1).transpose(0, 1).to(at::kBFloat16).contiguous();
  }

  Tensor scores(size_t sequence) const {
    const Tensor all = part(query_, sequence).matmul(part(key_, sequence).mT()).mul(scale_);
    const Tensor seen = all.new_ones(all.sizes(), at::kBool).tril().triu(-keys_before_);
    return all.masked_fill(seen.logical_not(), -std::numeric_limits<float>::infinity());
  }

  Tensor query_;
  Tensor key_;
  Tensor value_;
  double scale_;
  int64_t keys_before_;
  std::vector<int64_t> lengths_;
};

void check_fused_optimizer(const Stack& in) {
  const Tensor weight = in[0].toTensorList()[0];
  for (int list = 0; list < 4; ++list) {
    const Tensor tensor = in[list].toTensorList()[0];
    TORCH_CHECK(tensor.is_contiguous() && tensor.sizes() == weight.sizes() && tensor.strides() == weight.strides() &&
                tensor.scalar_type() == at::kFloat);
  }
  TORCH_CHECK(in[5].toTensorList().get(0).scalar_type() == at::kFloat);
}

}  // namespace

bool run_cuda_only(const std::string& name, Stack& stack) {
  const c10::ArrayRef<c10::IValue> in(stack);
  if (name == "aten::mm.dtype") {
    stack = {mixed_matmul(stack)};
  } else if (name == "aten::mm.dtype_out") {
    const Tensor product = mixed_matmul(stack);
    TORCH_CHECK(in[3].toTensor().sizes() == product.sizes() && in[3].toTensor().scalar_type() == at::kFloat);
    stack = {in[3].toTensor().copy_(product)};
  } else if (name == "aten::_fused_rms_norm_backward") {
    stack = rms_norm_backward(stack);
  } else if (name == "aten::_flash_attention_forward") {
    stack = Flash(in.slice(0, 3), in.slice(3, 6), in.slice(10)).forward();
  } else if (name == "aten::_flash_attention_backward") {
    stack = Flash(in.slice(1, 3), in.slice(6, 6), in.slice(14))
                .backward(in[0].toTensor(), in[4].toTensor(), in[5].toTensor());
  } else {
    if (name.starts_with("aten::_fused_adam")) check_fused_optimizer(stack);
    return false;
  }
  return true;
}

}  // namespace shardtune::stand_in
