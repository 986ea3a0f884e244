#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <array>
#include <optional>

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
  std::optional<c10::Stream> stream;  // None on a CPU.

  // ATen sends its work to the thread's current stream, and one thread may feed several.
  void make_current() const {
    if (!stream) return;
    const c10::impl::VirtualGuardImpl runtime(device.type());
    runtime.exchangeDevice(device);
    runtime.exchangeStream(*stream);
  }

  // Every kernel starts with one of these, and so runs on the right stream.
  at::Tensor operator()(const Matrix& matrix) const {
    make_current();
    const at::Device where = matrix.place == Place::kHost ? at::Device(at::kCPU) : device;
    const std::array sizes = {matrix.rows, matrix.cols};
    const std::array<int64_t, 2> strides = {matrix.stride, 1};
    return at::for_blob(matrix.data, sizes)
        .strides(strides)
        .options(at::TensorOptions(scalar_type(matrix.type)).device(where))
        .target_device(where)
        .make_tensor();
  }

  // For reading: a copy unless the matrix is fp32.
  at::Tensor fp32(const Matrix& matrix) const { return (*this)(matrix).to(at::kFloat); }
};

}  // namespace shardtune::ops::portable
