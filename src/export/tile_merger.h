#pragma once

#include <memory>
#include <span>
#include <vector>

#include "export/gpu_matmul.h"
#include "export/rounding.h"
#include "export/tensor_plan.h"
#include "ops/kernels.h"

namespace shardtune::exporting {

// Whole rows of a tensor, or any stretch of a plain one.
struct TileRange {
  int64_t first_element() const { return first_row * cols; }

  int64_t first_row = 0;
  int64_t rows = 0;
  int64_t cols = 0;
};

// Memory that is used again and again, and grows to the largest size asked for.
class Buffer {
 public:
  ops::Matrix matrix(int64_t rows, int64_t cols, ops::DType type = ops::DType::kF32);
  std::span<std::byte> bytes(int64_t count);

 private:
  ops::Allocation memory_;
  int64_t capacity_ = 0;
};

// What every tile of one adapted tensor needs.
struct Factors {
  Buffer memory;
  ops::Matrix right;                 // `a`, or `b` if transposed.
  std::vector<float> column_scales;  // For DoRA on a transposed tensor.
};

// The arithmetic of a merge, one tile at a time on one thread. Reading and computing are separate calls, so that
// threads can take turns at them.
class TileMerger {
 public:
  TileMerger();

  void read_floats(const StoredTensor& tensor, int64_t first_element, std::span<float> values);
  void read_right_factor(const TensorPlan& tensor, Factors& factors);

  void read(const TensorPlan& tensor, const TileRange& tile);

  // The tile that was read last, in the output's type, until the next call. Throws InputError if it is not finite.
  std::span<const std::byte> compute(const TensorPlan& tensor, const TileRange& tile, const Factors& factors);

 private:
  void read_left_factor(const TensorPlan& tensor, const TileRange& tile);
  void multiply_on_gpu(const TensorPlan& tensor, const TileRange& tile, const Factors& factors);
  void change(const TensorPlan& tensor, const TileRange& tile, const Factors& factors, int64_t first_col,
              const ops::Matrix& values);
  void round(const TensorPlan& tensor, const StochasticRounding& rounding, int64_t first_element,
             const ops::Matrix& stored, const ops::Matrix& values);

  std::unique_ptr<ops::Kernels> kernels_;
  std::unique_ptr<GpuMatmul> gpu_;
  Buffer product_;  // From the GPU.
  Buffer stored_;
  Buffer left_;
  Buffer narrow_;
  Buffer block_;
  Buffer before_;
  Buffer converted_;
};

}  // namespace shardtune::exporting
