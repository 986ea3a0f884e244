#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <type_traits>

#include "base/error.h"

namespace shardtune::ops {

enum class DType : uint8_t { kF32, kBF16, kF16, kI32 };

constexpr int64_t bytes_of(DType type) { return type == DType::kBF16 || type == DType::kF16 ? 2 : 4; }

constexpr std::string_view name_of(DType type) {
  switch (type) {
    case DType::kF32:
      return "fp32";
    case DType::kBF16:
      return "bf16";
    case DType::kF16:
      return "fp16";
    case DType::kI32:
      return "int32";
  }
  return "";
}

// On a CPU both are ordinary memory.
enum class Place : uint8_t { kHost, kDevice };

// A view of row-major memory that something else owns. Unlike an at::Tensor it costs no allocation to make or slice,
// and needs none of libtorch's headers. A vector is a matrix of one row. The default view stands for "not wanted".
struct Matrix {
  std::byte* data = nullptr;
  DType type = DType::kF32;
  Place place = Place::kHost;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;  // Elements from one row to the next.

  explicit operator bool() const { return data != nullptr; }
  int64_t size() const { return rows * cols; }
  bool contiguous() const { return rows <= 1 || stride == cols; }

  template <typename T>
  T* row(int64_t index) const {
    return reinterpret_cast<T*>(data) + index * stride;
  }

  Matrix row_range(int64_t first, int64_t count) const {
    if (!*this) return {};
    expect(first >= 0 && count >= 0 && first + count <= rows, "rows inside the matrix");
    return {data + first * stride * bytes_of(type), type, place, count, cols, stride};
  }

  Matrix col_range(int64_t first, int64_t count) const {
    if (!*this) return {};
    expect(first >= 0 && count >= 0 && first + count <= cols, "columns inside the matrix");
    return {data + first * bytes_of(type), type, place, rows, count, stride};
  }

  Matrix top(int64_t count) const { return row_range(0, count); }

  // The first new_rows * new_cols elements in another shape.
  Matrix shaped(int64_t new_rows, int64_t new_cols) const {
    if (!*this) return {};
    expect(contiguous() && new_rows * new_cols <= size(), "a contiguous matrix that holds the new shape");
    return {data, type, place, new_rows, new_cols, new_cols};
  }

  Matrix flat() const { return shaped(1, size()); }

  std::span<std::byte> bytes() const {
    expect(contiguous(), "a contiguous matrix");
    return {data, static_cast<size_t>(size() * bytes_of(type))};
  }
};

// A view of host values as `rows` rows.
template <typename T>
Matrix host_matrix(std::span<T> values, int64_t rows = 1) {
  using Value = std::remove_const_t<T>;
  static_assert(std::is_same_v<Value, float> || std::is_same_v<Value, int32_t>);
  const int64_t cols = rows == 0 ? 0 : std::ssize(values) / rows;
  return {reinterpret_cast<std::byte*>(const_cast<Value*>(values.data())),
          std::is_same_v<Value, float> ? DType::kF32 : DType::kI32,
          Place::kHost,
          rows,
          cols,
          cols};
}

// Both as one matrix, if `below` follows `above` in memory.
inline std::optional<Matrix> stacked(Matrix above, const Matrix& below) {
  const bool alike = above.type == below.type && above.cols == below.cols && above.stride == below.stride;
  if (!alike || below.data != above.data + above.rows * above.stride * bytes_of(above.type)) return std::nullopt;
  above.rows += below.rows;
  return above;
}

}  // namespace shardtune::ops
