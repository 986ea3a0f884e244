// A few rows times a block of fp32 panels. Highway compiles this once per instruction set, so the guard toggles.
#if defined(SHARDTUNE_FP32_STRIP_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDTUNE_FP32_STRIP_INL_H
#undef SHARDTUNE_FP32_STRIP_INL_H
#else
#define SHARDTUNE_FP32_STRIP_INL_H
#endif

#include <array>

#include "ops/tuned/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {

// Twelve sums, two vectors of the panel and a value of the left operand fill the registers of AVX2.
constexpr int64_t kStripRows = 6;
constexpr int64_t kUnrolled = 16;

// A strip's rows of the left operand where they are,
struct RowsInPlace {
  HWY_INLINE float at(int row, int64_t k) const { return (row < 3 ? first : first + 3 * stride)[row % 3 * stride + k]; }
  HWY_INLINE void advance(int64_t depth) { first += depth; }

  const float* first;
  int64_t stride;
};

// or copied to [depth, kStripRows].
struct PackedRows {
  HWY_INLINE float at(int row, int64_t k) const { return first[k * kStripRows + row]; }
  HWY_INLINE void advance(int64_t depth) { first += depth * kStripRows; }

  const float* first;
};

template <int kRows, typename Left>
HWY_INLINE void multiply_tile(Left a, const float* panel, int64_t depth, const TileTarget& target) {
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

template <int kRows = kStripRows, typename Left>
HWY_NOINLINE HWY_FLATTEN void multiply_strip(Left a, const float* panels, int64_t depth, TileTarget target) {
  if constexpr (kRows > 1) {
    if (target.rows < kRows) return multiply_strip<kRows - 1>(a, panels, depth, target);
  }
  for (; target.cols > 0; target.cols -= kPanelCols, target.corner += kPanelCols, panels += depth * kPanelCols) {
    multiply_tile<kRows>(a, panels, depth, target);
  }
}

// A matmul's additions to one block of columns.
class BlockAdditions {
 public:
  static constexpr int64_t floats_for(int64_t cols) { return kMostAdditions * kDeepestAddition * cols; }

  BlockAdditions(const MatmulCall& call, Span cols, float* scratch) : out_(call.out) {
    for (const ThinMatmul& thin : call.additions) {
      const int64_t first = std::max(cols.first, thin.first_column);
      const int64_t count = std::min(cols.end(), thin.first_column + thin.b.cols()) - first;
      if (count <= 0) continue;
      pack_panels(thin.b, {0, thin.a.cols}, {first - thin.first_column, count}, thin.a.cols, scratch);
      parts_[count_++] = {&thin, {first, count}, scratch};
      scratch += thin.a.cols * round_up(count, kPanelCols);
    }
  }

  void add_to(Span rows) const {
    for (const auto& [thin, cols, panels] : std::span(parts_).first(count_)) {
      for (int64_t row = rows.first; row < rows.end(); row += kStripRows) {
        multiply_strip(
            RowsInPlace{thin->a.row<float>(row), thin->a.stride}, panels, thin->a.cols,
            {out_.row<float>(row) + cols.first, out_.stride, rows.end() - row, cols.count, Write::kAdd, thin->scale});
      }
    }
  }

 private:
  struct Part {
    const ThinMatmul* thin;
    Span cols;
    const float* panels;
  };

  Matrix out_;
  std::array<Part, kMostAdditions> parts_{};
  size_t count_ = 0;
};

}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
