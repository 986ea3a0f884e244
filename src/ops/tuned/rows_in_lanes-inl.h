// The matmul of some tens of rows by a weight [outputs, inputs], as its transpose: the rows are laid out in panels, and
// strips of the weight pass by them. The weight then needs only widening, which like its fetching is done between the
// multiplications. Highway compiles this once per instruction set, so the guard toggles.
#if defined(SHARDTUNE_ROWS_IN_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDTUNE_ROWS_IN_LANES_INL_H
#undef SHARDTUNE_ROWS_IN_LANES_INL_H
#else
#define SHARDTUNE_ROWS_IN_LANES_INL_H
#endif

#include "ops/tuned/fp32_block-inl.h"
#include "ops/tuned/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {

// A chunk is [kStripRows, kUnrolled] of the weight, in fp32. A ring holds those of a part of the depth, and the next.
constexpr int64_t kChunkFloats = kStripRows * kUnrolled;
constexpr int64_t kRingChunks = 32;
static_assert(kRingChunks * kUnrolled > kMostDepth);

HWY_INLINE float* chunk_in(float* ring, uint64_t index) { return ring + index % kRingChunks * kChunkFloats; }

// Widens a block of the weight chunk by chunk, along each strip in turn.
template <typename T>
class Widener {
 public:
  HWY_INLINE explicit Widener(const Matrix& block) : block_(&block), ahead_(kStripsAhead * kStripRows * block.stride) {
    begin_strip(0);
  }

  HWY_INLINE void widen_row(int row, float* chunk) const {
    HWY_UNROLL(4) for (int64_t k = 0; k < kUnrolled; k += kLanes) {
      hn::Store(WholeVector{input_ + k}.load(rows_[row]), kFloats, chunk + row * kUnrolled + k);
    }
    hwy::Prefetch(rows_[row] + (input_ + ahead_));
  }

  HWY_INLINE void advance() {
    input_ += kUnrolled;
    if (HWY_UNLIKELY(input_ == block_->cols)) begin_strip(first_output_ + kStripRows);
  }

 private:
  static constexpr int64_t kStripsAhead = 2;

  // Past the last output, that one is repeated.
  HWY_INLINE void begin_strip(int64_t first_output) {
    first_output_ = first_output;
    input_ = 0;
    HWY_UNROLL(6) for (int row = 0; row < kStripRows; ++row) {
      rows_[row] = block_->row<T>(std::min(first_output + row, block_->rows - 1));
    }
  }

  const Matrix* block_;
  int64_t ahead_;  // How far on the weights are that it prefetches.
  const T* rows_[kStripRows] = {};
  int64_t first_output_ = 0;
  int64_t input_ = 0;
};

// Stands in for a Widener once the chunks are there.
struct AlreadyWide {
  HWY_INLINE void widen_row(int /*row*/, float* /*chunk*/) const {}
  HWY_INLINE void advance() {}
};

// totals [kStripRows, kPanelCols] += scale * (the ring's `chunks`) panel, for the panel's first kVectors vectors.
// Each chunk's successor is widened meanwhile.
template <int kVectors, typename Source>
HWY_NOINLINE HWY_FLATTEN void multiply_chunks(Source& shared_source, float* ring, Span chunks, const float* panel,
                                              float scale, float* totals) {
  Source source = shared_source;  // A copy stays in registers.
  Vec sums[kStripRows][kVectors];
  HWY_UNROLL(6) for (auto& of_row : sums) { HWY_UNROLL(2) for (Vec& sum : of_row) sum = splat(0); }
  for (int64_t index = chunks.first; index < chunks.end(); ++index, panel += kUnrolled * kPanelCols) {
    const float* const chunk = chunk_in(ring, index);
    float* const next = chunk_in(ring, index + 1);
    HWY_UNROLL(16) for (int k = 0; k < kUnrolled; ++k) {
      Vec in[kVectors];
      HWY_UNROLL(2) for (int v = 0; v < kVectors; ++v) in[v] = hn::Load(kFloats, panel + k * kPanelCols + v * kLanes);
      HWY_UNROLL(6) for (int row = 0; row < kStripRows; ++row) {
        const Vec weight = splat(chunk[row * kUnrolled + k]);
        HWY_UNROLL(2) for (int v = 0; v < kVectors; ++v) sums[row][v] = hn::MulAdd(weight, in[v], sums[row][v]);
      }
      if (k % 2 == 0 && k / 2 < kStripRows) source.widen_row(k / 2, next);
    }
    source.advance();
  }
  HWY_UNROLL(6) for (int row = 0; row < kStripRows; ++row) {
    HWY_UNROLL(2) for (int v = 0; v < kVectors; ++v) {
      float* const total = totals + row * kPanelCols + v * kLanes;
      hn::Store(hn::MulAdd(sums[row][v], splat(scale), hn::Load(kFloats, total)), kFloats, total);
    }
  }
  shared_source = source;
}

// The result is transposed for this many outputs at a time, which are whole strips and whole cache lines.
constexpr int64_t kOutputsPerTile = 8 * kStripRows;
constexpr int64_t kTileFloats = kOutputsPerTile * kPanelCols;
constexpr int64_t kPanelsFloats = kFewRowsFloats - kRingChunks * kChunkFloats - kFewRows * kOutputsPerTile;
static_assert(kPanelsFloats >= kFewRows * kMostDepth && kFewRowsFloats >= kThreadFloats);

// `totals` are panels of [kOutputsPerTile, kPanelCols].
HWY_INLINE void write_transposed(const float* totals, const Matrix& out) {
  for (int64_t row = 0; row < out.rows; row += kColumnsPerStep<float>) {
    const float* const corner = totals + row / kPanelCols * kTileFloats + row % kPanelCols;
    each_vector(out.cols, [&](auto at) HWY_ATTR {
      each_column(corner + at.offset * kPanelCols, kPanelCols, [&](int index, Vec values) HWY_ATTR {
        if (row + index < out.rows) at.store(values, out.row<float>(row + index));
      });
    });
  }
}

// The `parts` of the depth, for the outputs in `cols`.
template <typename T>
HWY_NOINLINE void multiply_parts(const MatmulCall& call, Span cols, Span parts, float* scratch) {
  const int64_t rows = call.out.rows;
  const int64_t padded_rows = round_up(rows, kPanelCols);
  const int64_t depth_parts = ceil_div(call.a.cols(), kMostDepth);
  const auto depth_of = [&](int64_t part) { return part_of(call.a.cols(), kUnrolled, depth_parts, part); };
  const Span depth{depth_of(parts.first).first, depth_of(parts.end() - 1).end() - depth_of(parts.first).first};
  float* const panels = scratch;
  float* const ring = panels + kPanelsFloats;
  float* const totals = ring + kRingChunks * kChunkFloats;
  pack_panels(transposed(call.a.matrix), depth, {0, rows}, depth.count, panels);

  const Matrix weight = call.b.matrix.row_range(cols.first, cols.count).col_range(depth.first, depth.count);
  Widener<T> widener(weight);
  for (int row = 0; row < kStripRows; ++row) widener.widen_row(row, ring);
  widener.advance();
  Span chunks{0, 0};
  const auto multiply_panel = [&](auto& source, int64_t row, int64_t first_input, int64_t output) HWY_ATTR {
    const float* const panel = panels + row * depth.count + (first_input - depth.first) * kPanelCols;
    float* const tile = totals + row * kOutputsPerTile + output * kPanelCols;
    if (rows - row <= kLanes) return multiply_chunks<1>(source, ring, chunks, panel, call.scale, tile);
    multiply_chunks<kPanelVectors>(source, ring, chunks, panel, call.scale, tile);
  };

  for (int64_t col = cols.first; col < cols.end(); col += kOutputsPerTile) {
    const Matrix out = call.out.col_range(col, std::min(kOutputsPerTile, cols.end() - col));
    if (parts.first > 0 || call.write == Write::kAdd) {
      pack_panels(transposed(out), {0, out.cols}, {0, rows}, kOutputsPerTile, totals);
    } else {
      std::fill_n(totals, padded_rows * kOutputsPerTile, 0.0F);
    }
    for (int64_t output = 0; output < out.cols; output += kStripRows) {
      for (int64_t part = parts.first; part < parts.end(); ++part) {
        const Span inputs = depth_of(part);
        chunks = {chunks.end(), inputs.count / kUnrolled};
        multiply_panel(widener, 0, inputs.first, output);
        AlreadyWide wide;
        for (int64_t row = kPanelCols; row < rows; row += kPanelCols) multiply_panel(wide, row, inputs.first, output);
      }
    }
    write_transposed(totals, out);
  }
}

// For a depth that is a multiple of kUnrolled. It takes as many parts of it at a time as the scratch memory has panels
// for.
template <typename T>
HWY_INLINE void multiply_widening(const MatmulCall& call, Span cols, float* scratch) {
  const int64_t depth_parts = ceil_div(call.a.cols(), kMostDepth);
  const int64_t deepest = round_up(ceil_div(call.a.cols(), depth_parts), kUnrolled);
  const int64_t passes = ceil_div(depth_parts, kPanelsFloats / (deepest * round_up(call.out.rows, kPanelCols)));
  for (int64_t pass = 0; pass < passes; ++pass) {
    multiply_parts<T>(call, cols, part_of(depth_parts, 1, passes, pass), scratch);
  }
}

}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
