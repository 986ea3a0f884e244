#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>

#include "ops/operands.h"

// Sums whose bits depend neither on the order of their terms nor on how those are grouped. Each term is rounded once,
// to a multiple of kFixedUnit, and the multiples are added as 64-bit integers. The lowest integer stands for NaN, and
// stays through every later sum. A vector *in fixed point* is int32, with kFixedWords for each element, in host memory.
namespace shardtune::ops {

constexpr int64_t kFixedWords = 2;
constexpr int64_t kFixedGroup = 8;  // A vector's elements are a multiple of this.

// Under a millionth of Adam's usual epsilon, beside which it is as fine as fp32 is.
constexpr double kFixedUnit = 0x1p-46;

// If each of so many terms is smaller than this, no sum of them overflows.
constexpr double fixed_limit(int64_t terms) {
  return 0x1p63 * kFixedUnit / static_cast<double>(std::bit_ceil<uint64_t>(std::max<int64_t>(terms, 1)));
}

// `out` is in fixed point, and so is each vector unless it is fp32. Elements of those are rounded, or become NaN unless
// they are smaller than `limit`. `out` may be one of the vectors.
void sum_fixed(std::span<const Matrix> vectors, double limit, Matrix out, Write write);

// For vectors that are all in fixed point.
inline void add_fixed(std::span<const Matrix> vectors, Matrix out) { sum_fixed(vectors, 0, out, Write::kOverwrite); }

// Into fp32, in memory of its own.
void fixed_to_float(Matrix sums, Matrix out);

}  // namespace shardtune::ops
