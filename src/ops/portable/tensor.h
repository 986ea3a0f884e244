#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>

#include "ops/kernels.h"

namespace shardtune::ops::portable {

inline at::ScalarType scalar_type(DType type) {
  switch (type) {
    case DType::kF32:
      return at::kFloat;
    case DType::kBF16:
      return at::kBFloat16;
    case DType::kF16:
      return at::kHalf;
    case DType::kI32:
      return at::kInt;
  }
  return at::ScalarType::Undefined;
}

// Views matrices as tensors, knowing which device Place::kDevice means.
struct TensorViewer {
  at::Device device;

  at::Tensor operator()(const Matrix& matrix) const {
    const at::Device where = matrix.place == Place::kHost ? at::Device(at::kCPU) : device;
    return at::from_blob(matrix.data, {matrix.rows, matrix.cols}, {matrix.stride, 1},
                         at::TensorOptions(scalar_type(matrix.type)).device(where));
  }

  // For reading: a copy unless the matrix is fp32.
  at::Tensor fp32(const Matrix& matrix) const { return (*this)(matrix).to(at::kFloat); }
};

void blocked_attention(const TensorViewer& view, const Attention& call);
void blocked_attention_backward(const TensorViewer& view, const Attention& call, const AttentionGradients& grads);

}  // namespace shardtune::ops::portable
