// One thread's block of an fp32 matmul. Highway compiles this once per instruction set, so the guard toggles.
#if defined(SHARDTUNE_FP32_BLOCK_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDTUNE_FP32_BLOCK_INL_H
#undef SHARDTUNE_FP32_BLOCK_INL_H
#else
#define SHARDTUNE_FP32_BLOCK_INL_H
#endif

#include "ops/tuned/fp32_strip-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {

// Half of the smallest second-level cache holds a block of panels.
constexpr int64_t kBlockFloats = 64 << 10;
constexpr int64_t kMostDepth = 384;
// A transposed left operand is copied this many rows at a time, which is three whole cache lines.
constexpr int64_t kPackedRows = 8 * kStripRows;
constexpr int64_t kPackedFloats = kPackedRows * kMostDepth;
constexpr int64_t kMostCols = 512;
constexpr int64_t kThreadFloats = kBlockFloats + kPackedFloats + BlockAdditions::floats_for(kMostCols);

// The most columns of a block whose panels fit, if the depth is cut into parts of at most kMostDepth words.
inline int64_t most_block_cols(int64_t depth) {
  const int64_t deepest = round_up(ceil_div(depth, ceil_div(depth, kMostDepth)), kUnrolled);
  return std::min(kBlockFloats / deepest, kMostCols);
}

// `source` is [depth, rows].
inline void pack_transposed_rows(const Matrix& source, float* tiles) {
  constexpr int64_t kRowsAhead = 8;
  const int64_t whole = source.cols / kStripRows * kStripRows;
  for (int64_t k = 0; k < source.rows; ++k) {
    const float* from = source.row<float>(k);
    float* to = tiles + k * kStripRows;
    prefetch_bytes(source.row<float>(k + kRowsAhead), source.cols * sizeof(float));
    for (int64_t row = 0; row < whole; row += kStripRows, to += source.rows * kStripRows) {
      hwy::CopyBytes<kStripRows * sizeof(float)>(from + row, to);
    }
    for (int64_t row = whole; row < source.cols; ++row) to[row - whole] = from[row];
  }
}

inline void multiply_block(const MatmulCall& call, Span rows, Span cols, float* scratch) {
  const int64_t depth_parts = ceil_div(call.a.cols(), kMostDepth);
  const Matrix& a = call.a.matrix;
  float* const panels = scratch;
  float* const packed_rows = panels + kBlockFloats;
  const BlockAdditions additions(call, cols, packed_rows + kPackedFloats);
  for (int64_t part = 0; part < depth_parts; ++part) {
    const Span depth = part_of(call.a.cols(), kUnrolled, depth_parts, part);
    pack_panels(call.b, depth, cols, depth.count, panels);
    for (int64_t row = rows.first; row < rows.end(); row += kStripRows) {
      const TileTarget target{call.out.row<float>(row) + cols.first, call.out.stride, rows.end() - row, cols.count,
                              part == 0 ? call.write : Write::kAdd,  call.scale};
      if (call.a.transposed) {
        const int64_t packed = (row - rows.first) % kPackedRows;
        if (packed == 0) {
          pack_transposed_rows(a.row_range(depth.first, depth.count).col_range(row, std::min(kPackedRows, target.rows)),
                               packed_rows);
        }
        multiply_strip(PackedRows{packed_rows + packed * depth.count}, panels, depth.count, target);
      } else {
        multiply_strip(RowsInPlace{a.row<float>(row) + depth.first, a.stride}, panels, depth.count, target);
      }
      if (part + 1 == depth_parts) additions.add_to({row, std::min(kStripRows, target.rows)});
    }
  }
}

}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
