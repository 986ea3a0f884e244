// fp32 products for AVX2, where they outrun oneDNN's and need no compiling for each new number of tokens.
#include "ops/tuned/panel_product.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/tuned/fp32_product.cc"
#include <hwy/foreach_target.h>

#include "ops/tuned/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {
namespace {

#if HWY_TARGET == HWY_AVX2

// Twelve sums, two vectors of the panel and a value of the left operand fill the registers.
constexpr int64_t kTileRows = 6;
// Half of the smallest second-level cache holds a block of panels.
constexpr int64_t kBlockFloats = 64 << 10;
// Deeper sums visit the result less often. A transposed left operand is copied again for each block, so it wants wide
// and shallow ones.
constexpr int64_t kMostDepth = 576;
constexpr int64_t kMostTransposedDepth = 288;
constexpr int64_t kPackedRows = 8 * kTileRows;
constexpr int64_t kUnrolled = 16;

// A tile's rows of the left operand where they are,
struct RowsInPlace {
  HWY_INLINE float at(int row, int64_t k) const { return (row < 3 ? first : first + 3 * stride)[row % 3 * stride + k]; }
  HWY_INLINE void advance(int64_t depth) { first += depth; }

  const float* first;
  int64_t stride;
};

// or copied to [depth, kTileRows].
struct PackedRows {
  HWY_INLINE float at(int row, int64_t k) const { return first[k * kTileRows + row]; }
  HWY_INLINE void advance(int64_t depth) { first += depth * kTileRows; }

  const float* first;
};

template <int kRows, typename Left>
HWY_NOINLINE void multiply_tile(Left a, const float* panel, int64_t depth, const TileTarget& target) {
  Vec sums[kRows][kPanelVectors];
  HWY_UNROLL(6) for (int row = 0; row < kRows; ++row) sums[row][0] = sums[row][1] = splat(0);
  const auto add_step = [&](int64_t k) HWY_ATTR {
    const Vec left = hn::Load(kFloats, panel + k * kPanelCols);
    const Vec right = hn::Load(kFloats, panel + k * kPanelCols + kLanes);
    HWY_UNROLL(6) for (int row = 0; row < kRows; ++row) {
      const Vec value = splat(a.at(row, k));
      sums[row][0] = hn::MulAdd(value, left, sums[row][0]);
      sums[row][1] = hn::MulAdd(value, right, sums[row][1]);
    }
  };
  target.prefetch<kRows>();
  for (; depth >= kUnrolled; depth -= kUnrolled, a.advance(kUnrolled), panel += kUnrolled * kPanelCols) {
    HWY_UNROLL(16) for (int64_t k = 0; k < kUnrolled; ++k) add_step(k);
  }
  for (; depth > 0; --depth, a.advance(1), panel += kPanelCols) add_step(0);
  target.store(sums);
}

// One tile's rows by a block of panels.
template <int kRows = kTileRows, typename Left>
HWY_INLINE void multiply_strip(Left a, const float* panels, int64_t depth, TileTarget target) {
  if constexpr (kRows > 1) {
    if (target.rows < kRows) return multiply_strip<kRows - 1>(a, panels, depth, target);
  }
  for (; target.cols > 0; target.cols -= kPanelCols, target.corner += kPanelCols, panels += depth * kPanelCols) {
    multiply_tile<kRows>(a, panels, depth, target);
  }
}

// `source` is [depth, rows].
void pack_transposed_rows(const Matrix& source, float* tiles) {
  constexpr int64_t kRowsAhead = 8;
  const int64_t whole = source.cols / kTileRows * kTileRows;
  for (int64_t k = 0; k < source.rows; ++k) {
    const float* from = source.row<float>(k);
    float* to = tiles + k * kTileRows;
    prefetch_bytes(source.row<float>(k + kRowsAhead), source.cols * sizeof(float));
    for (int64_t row = 0; row < whole; row += kTileRows, to += source.rows * kTileRows) {
      hwy::CopyBytes<kTileRows * sizeof(float)>(from + row, to);
    }
    for (int64_t row = whole; row < source.cols; ++row) to[row - whole] = from[row];
  }
}

void multiply_block(const ProductCall& call, Span rows, Span cols, int64_t depth_parts, float* scratch) {
  const Matrix& a = call.a.matrix;
  float* const panels = scratch;
  float* const packed_rows = scratch + kBlockFloats;
  for (int64_t part = 0; part < depth_parts; ++part) {
    const Span depth = part_of(call.a.cols(), kUnrolled, depth_parts, part);
    pack_panels(call.b, depth, cols, depth.count, panels);
    for (int64_t row = rows.first; row < rows.end(); row += kTileRows) {
      const TileTarget target{call.out.row<float>(row) + cols.first, call.out.stride, rows.end() - row, cols.count,
                              part == 0 ? call.write : Write::kAdd, call.scale};
      if (!call.a.transposed) {
        multiply_strip(RowsInPlace{a.row<float>(row) + depth.first, a.stride}, panels, depth.count, target);
        continue;
      }
      const int64_t packed = (row - rows.first) % kPackedRows;
      if (packed == 0) {
        pack_transposed_rows(a.row_range(depth.first, depth.count).col_range(row, std::min(kPackedRows, target.rows)),
                             packed_rows);
      }
      multiply_strip(PackedRows{packed_rows + packed * depth.count}, panels, depth.count, target);
    }
  }
}

bool multiply(const ProductCall& call, Scratch& per_thread) {
  // Packing a weight costs as much as multiplying it by a few rows.
  if (call.out.rows < kTileRows) return false;
  const int64_t thread_floats = kBlockFloats + kPackedRows * kMostTransposedDepth;
  float* const scratch = per_thread.get<float>(thread_count() * thread_floats);
  const int64_t depth_parts = ceil_div(call.a.cols(), call.a.transposed ? kMostTransposedDepth : kMostDepth);
  const int64_t deepest = round_up(ceil_div(call.a.cols(), depth_parts), kUnrolled);
  parallel_blocks(call.out, kTileRows, kPanelCols, kBlockFloats / deepest, [&](Span rows, Span cols) {
    multiply_block(call, rows, cols, depth_parts, scratch + thread_index() * thread_floats);
  });
  return true;
}

#else

bool multiply(const ProductCall& /*call*/, Scratch& /*per_thread*/) { return false; }

#endif

}  // namespace
}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtune::ops::tuned {

HWY_EXPORT(multiply);

bool multiply_in_fp32_panels(const ProductCall& call, Scratch& per_thread) {
  return HWY_DYNAMIC_DISPATCH(multiply)(call, per_thread);
}

}  // namespace shardtune::ops::tuned
#endif
