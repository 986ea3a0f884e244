#include "export/tile_merger.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/quantity.h"

namespace shardtune::exporting {
namespace {

using ops::DType;
using ops::Matrix;

// A block is widened, added to and rounded while it is still in the cache.
constexpr int64_t kBlockCols = 256;
// It is rounded in bands of about this many elements, whose several passes stay in the first-level cache.
constexpr int64_t kBandElements = 4096;

DType float_type_of(const weights::TensorInfo& info) {
  const std::optional<DType> type = weights::float_type(info.type);
  expect(type.has_value(), "a tensor of floats");
  return type.value_or(DType::kF32);
}

std::span<float> floats_of(const Matrix& matrix) { return {matrix.row<float>(0), static_cast<size_t>(matrix.size())}; }

// `a` is held block by block, as the rows of a wide matrix lie a power of two apart and evict each other from the
// cache.
Matrix block_of_a(const Matrix& right, int64_t rank, int64_t first_col) {
  return right.row_range(first_col / kBlockCols * rank, rank);
}

// The adapter's change to a tile's columns from `first_col` on.
void multiply(ops::Kernels& kernels, const TensorPlan& tensor, const Matrix& left, const Matrix& right,
              int64_t first_col, const Matrix& out, ops::Write write) {
  if (tensor.transposed) {
    return kernels.matmul(ops::transposed(left), ops::transposed(right.row_range(first_col, out.cols)), out, write,
                          tensor.scale);
  }
  for (int64_t col = 0; col < out.cols; col += kBlockCols) {
    const Matrix part = out.col_range(col, std::min(kBlockCols, out.cols - col));
    kernels.matmul(left, block_of_a(right, left.cols, first_col + col).col_range(0, part.cols), part, write,
                   tensor.scale);
  }
}

Matrix left_factor(Buffer& memory, const TensorPlan& tensor, const TileRange& tile) {
  return tensor.transposed ? memory.matrix(tensor.a.rows(), tile.rows) : memory.matrix(tile.rows, tensor.a.rows());
}

// Calls body(first row, rows) for each band of a block. The rows of `stored` are too short and too far apart for the
// hardware to foresee, so each band's are asked for during the one before.
template <typename Body>
void for_each_band(const Matrix& stored, const Body& body) {
  constexpr int64_t kLineBytes = 64;
  const int64_t height = ceil_div(kBandElements, stored.cols);
  const int64_t asked_bytes = std::min(stored.cols, kBlockCols) * bytes_of(stored.type);
  for (int64_t first = 0; first < stored.rows; first += height) {
    for (int64_t row = first + height; row < std::min(first + 2 * height, stored.rows); ++row) {
      const std::byte* const start = stored.row_range(row, 1).data;
      for (int64_t byte = 0; byte < asked_bytes; byte += kLineBytes) __builtin_prefetch(start + byte);
    }
    body(first, std::min(height, stored.rows - first));
  }
}

// A float is infinite or NaN if its exponent is all ones, and only then does adding one to that carry into the sign.
[[gnu::target_clones("avx2", "default")]] bool all_finite(const Matrix& values) {
  const uint64_t lanes = values.type == DType::kF32 ? 0x0000'0001'0000'0001 : 0x0001'0001'0001'0001;
  const uint64_t exponent = values.type == DType::kF32 ? 0x7f80'0000 : values.type == DType::kBF16 ? 0x7f80 : 0x7c00;
  const uint64_t lowest = exponent & (~exponent + 1);
  const std::span<const std::byte> bytes = values.bytes();
  uint64_t carries = 0;
  const auto look_at = [&](size_t at, size_t count) {
    uint64_t word = 0;
    std::memcpy(&word, bytes.data() + at, count);
    carries |= (word & exponent * lanes) + lowest * lanes;
  };
  constexpr size_t kWord = sizeof(uint64_t);
  constexpr size_t kStretch = 1024;  // A loop of a fixed length is vectorised.
  size_t first = 0;
  for (; first + kStretch <= bytes.size(); first += kStretch) {
    for (size_t at = 0; at < kStretch; at += kWord) look_at(first + at, kWord);
  }
  for (; first < bytes.size(); first += kWord) look_at(first, std::min(kWord, bytes.size() - first));
  return (carries & (exponent + lowest) * lanes) == 0;
}

void check_finite(const TensorPlan& tensor, const Matrix& values) {
  // Other tensors are masks and bounds, which may hold infinities on purpose.
  const std::string& name = tensor.info.name;
  const bool is_parameter =
      tensor.is_changed() || name.ends_with("weight") || name.ends_with("_proj") || name.ends_with("bias");
  if (!is_parameter || all_finite(values)) return;
  throw InputError("{} has values that are not finite in {}{}; {}", name, ops::name_of(values.type),
                   tensor.is_changed() ? " once it is merged" : "",
                   values.type == DType::kF16
                       ? "if they are only too large for it, use --dtype bf16"
                       : "the weights are damaged, or training diverged: use an earlier checkpoint");
}

float norm_of(std::span<const float> row) {
  constexpr size_t kSums = 8;  // Independent, so that they overlap.
  std::array<double, kSums> sums{};
  size_t at = 0;
  for (; at + kSums <= row.size(); at += kSums) {
    for (size_t i = 0; i < kSums; ++i) sums[i] += static_cast<double>(row[at + i]) * row[at + i];
  }
  double total = 0;
  for (; at < row.size(); ++at) total += static_cast<double>(row[at]) * row[at];
  for (const double sum : sums) total += sum;
  return static_cast<float>(std::sqrt(total));
}

}  // namespace

std::span<std::byte> Buffer::bytes(int64_t count) {
  if (count > capacity_ || !memory_) {
    memory_.reset();
    memory_ = ops::allocate_host(count);
    capacity_ = count;
  }
  return {memory_.get(), static_cast<size_t>(count)};
}

Matrix Buffer::matrix(int64_t rows, int64_t cols, DType type) {
  return {bytes(rows * cols * bytes_of(type)).data(), type, ops::Place::kHost, rows, cols, cols};
}

TileMerger::TileMerger() : kernels_(ops::make_tuned_kernels()), gpu_(GpuMatmul::if_selected()) {}

void TileMerger::read_floats(const StoredTensor& tensor, int64_t first_element, std::span<float> values) {
  constexpr int64_t kChunk = 1 << 17;
  const DType type = float_type_of(tensor.info);
  if (type == DType::kF32) return tensor.read(first_element * bytes_of(type), std::as_writable_bytes(values));
  for (int64_t done = 0; done < std::ssize(values); done += kChunk) {
    const Matrix narrow = narrow_.matrix(1, std::min(kChunk, std::ssize(values) - done), type);
    tensor.read((first_element + done) * bytes_of(type), narrow.bytes());
    kernels_->copy(narrow, ops::host_matrix(values.subspan(done, narrow.cols)));
  }
}

void TileMerger::read_right_factor(const TensorPlan& tensor, Factors& factors) {
  if (tensor.transposed) {
    factors.right = factors.memory.matrix(tensor.b.rows(), tensor.b.cols());
    return read_floats(tensor.b, 0, floats_of(factors.right));
  }
  const int64_t rank = tensor.a.rows();
  const int64_t cols = tensor.a.cols();
  factors.right = factors.memory.matrix(ceil_div(cols, kBlockCols) * rank, kBlockCols);
  constexpr int64_t kReadAtOnce = 1 << 15;
  const int64_t height = ceil_div(kReadAtOnce, cols);
  for (int64_t row = 0; row < rank; row += height) {
    const Matrix rows = block_.matrix(std::min(height, rank - row), cols);
    read_floats(tensor.a, row * cols, floats_of(rows));
    for (int64_t col = 0; col < cols; col += kBlockCols) {
      const Matrix part = rows.col_range(col, std::min(kBlockCols, cols - col));
      kernels_->copy(part, block_of_a(factors.right, rank, col).row_range(row, rows.rows).col_range(0, part.cols));
    }
  }
}

void TileMerger::read_left_factor(const TensorPlan& tensor, const TileRange& tile) {
  const int64_t rank = tensor.a.rows();
  if (!tensor.transposed) return read_floats(tensor.b, tile.first_row * rank, floats_of(left_.matrix(tile.rows, rank)));
  // Only the tile's columns of `a`, which for an embedding is as long as the vocabulary.
  const Matrix left = left_.matrix(rank, tile.rows);
  for (int64_t row = 0; row < rank; ++row) {
    read_floats(tensor.a, row * tensor.a.cols() + tile.first_row, floats_of(left.row_range(row, 1)));
  }
}

void TileMerger::read(const TensorPlan& tensor, const TileRange& tile) {
  // A type that is not computed with is cut into tiles by the byte.
  const std::optional<DType> type = weights::float_type(tensor.start.info.type);
  const int64_t width = type ? bytes_of(*type) : 1;
  tensor.start.read(tile.first_element() * width, stored_.bytes(tile.rows * tile.cols * width));
  if (tensor.a) read_left_factor(tensor, tile);
}

std::span<const std::byte> TileMerger::compute(const TensorPlan& tensor, const TileRange& tile,
                                               const Factors& factors) {
  if (!weights::float_type(tensor.start.info.type)) return stored_.bytes(tile.rows * tile.cols);
  const Matrix in = stored_.matrix(tile.rows, tile.cols, float_type_of(tensor.start.info));
  const DType type = float_type_of(tensor.info);
  const Matrix out = type == in.type ? in : converted_.matrix(tile.rows, tile.cols, type);
  const StochasticRounding rounding(tensor.info.name, type);
  if (tensor.a && gpu_) multiply_on_gpu(tensor, tile, factors);
  if (tensor.is_changed()) {
    const bool needs_whole_rows = !tensor.a || (tensor.magnitude && !tensor.transposed);
    const int64_t step = needs_whole_rows ? tile.cols : kBlockCols;
    for (int64_t first_col = 0; first_col < tile.cols; first_col += step) {
      const Matrix block = block_.matrix(tile.rows, std::min(step, tile.cols - first_col));
      const Matrix stored = in.col_range(first_col, block.cols);
      for_each_band(stored, [&](int64_t row, int64_t rows) {
        kernels_->copy(stored.row_range(row, rows), block.row_range(row, rows));
      });
      change(tensor, tile, factors, first_col, block);
      for_each_band(stored, [&](int64_t row, int64_t rows) {
        const Matrix band = block.row_range(row, rows);
        round(tensor, rounding, tile.first_element() + row * tensor.start.cols() + first_col,
              stored.row_range(row, rows), band);
        kernels_->copy(band, out.row_range(row, rows).col_range(first_col, block.cols));
      });
    }
  } else if (type != in.type) {
    if (tensor.start.is_trained && in.type == DType::kF32) rounding.apply(tile.first_element(), floats_of(in));
    kernels_->copy(in.flat(), out.flat());
  }
  check_finite(tensor, out);
  return out.bytes();
}

// Leaves `values` as they are where the conversion that follows may round them to nearest.
void TileMerger::round(const TensorPlan& tensor, const StochasticRounding& rounding, int64_t first_element,
                       const Matrix& stored, const Matrix& values) {
  if (!rounding.drops_bits()) return;
  const int64_t row_elements = tensor.start.cols();
  const Matrix before = before_.matrix(values.rows, values.cols);
  kernels_->copy(stored, before);
  for (int64_t row = 0; row < values.rows; ++row) {
    const int64_t first = first_element + row * row_elements;
    const std::span<float> changed = floats_of(values.row_range(row, 1));
    if (tensor.start.is_trained) {
      rounding.apply(first, changed);
    } else {
      rounding.apply_if_needed(first, floats_of(before.row_range(row, 1)), changed);
    }
  }
}

void TileMerger::multiply_on_gpu(const TensorPlan& tensor, const TileRange& tile, const Factors& factors) {
  const Matrix product = gpu_->product(tile.rows, tile.cols);
  multiply(gpu_->kernels(), tensor, gpu_->tile_factor(left_factor(left_, tensor, tile)),
           gpu_->shared_factor(&tensor, factors.right), 0, product, ops::Write::kOverwrite);
  gpu_->kernels().copy(product, product_.matrix(tile.rows, tile.cols));
}

void TileMerger::change(const TensorPlan& tensor, const TileRange& tile, const Factors& factors, int64_t first_col,
                        const Matrix& values) {
  const auto row_of = [&](int64_t row) { return floats_of(values.row_range(row, 1)); };
  if (tensor.a && gpu_) {
    kernels_->copy(product_.matrix(tile.rows, tile.cols).col_range(first_col, values.cols), values, ops::Write::kAdd);
  } else if (tensor.a) {
    multiply(*kernels_, tensor, left_factor(left_, tensor, tile), factors.right, first_col, values, ops::Write::kAdd);
  }
  if (tensor.a && tensor.magnitude && tensor.transposed) {
    for (int64_t row = 0; row < tile.rows; ++row) {
      for (int64_t col = first_col; float& value : row_of(row)) value *= factors.column_scales[col++];
    }
  } else if (tensor.a && tensor.magnitude) {
    std::vector<float> scales(tile.rows);
    read_floats(tensor.magnitude, tile.first_row, scales);
    for (int64_t row = 0; row < tile.rows; ++row) scales[row] /= norm_of(row_of(row));
    kernels_->scale_rows(values, ops::host_matrix(std::span(scales), tile.rows), values);
  }
  if (tensor.addend) {
    std::vector<float> addend(values.size());
    read_floats(tensor.addend, tile.first_element(), addend);
    for (size_t i = 0; float& value : floats_of(values)) value += tensor.scale * addend[i++];
  }
  for (int64_t index = 0; index < std::ssize(tensor.replaced_rows); ++index) {
    const int64_t row = tensor.replaced_rows[index] - tile.first_row;
    if (row >= 0 && row < tile.rows) read_floats(tensor.replacement, index * tile.cols, row_of(row));
  }
}

}  // namespace shardtune::exporting
