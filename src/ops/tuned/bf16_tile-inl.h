// A strip of rows times a block of panels, in bf16. Highway compiles this once per instruction set, so the guard
// toggles.
//
// Operands are words, typed as float, of two values that are neighbours along the depth. A step multiplies one word.
#if defined(SHARDTUNE_BF16_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDTUNE_BF16_TILE_INL_H
#undef SHARDTUNE_BF16_TILE_INL_H
#else
#define SHARDTUNE_BF16_TILE_INL_H
#endif

#include "ops/tuned/lookahead.h"
#include "ops/tuned/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE::bf16 {

// The sums take three quarters of the registers. With AVX-512 a step is then 24 dot instructions for 14 loads.
constexpr int kTileRows = kLanes == 16 ? 12 : 6;
constexpr int64_t kStepsAtOnce = 4;  // Operands are padded with zeros to a multiple.
constexpr int64_t kMostSteps = 384;

// A strip of the left operand with its rows one after the other, a distance apart that spreads them over the cache,
struct RowByRow {
  static constexpr int64_t kRowPitch = kMostSteps + 16;
  static constexpr int64_t kStepPitch = 1;
};

// or with a vector for each step, which takes no shuffles if the operand is transposed.
struct StepByStep {
  static constexpr int64_t kRowPitch = 1;
  static constexpr int64_t kStepPitch = std::max<int64_t>(kLanes, 8);
};

// Strips of the second kind are packed several at a time, to use whole cache lines of the operand. They too
// are spread over the cache.
constexpr int64_t kBandStrips = 8;
constexpr int64_t kStripFloats = kMostSteps * StepByStep::kStepPitch + 16;
constexpr int64_t kBandFloats = kBandStrips * kStripFloats;

// Without a dot instruction, strips are widened as they are packed: a word's second value lies kBandFloats further on.
constexpr bool kHasDot = HWY_NATIVE_DOT_BF16 != 0;

HWY_INLINE Vec first_values(Vec words) {
  return hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::BitCast(hn::RebindToUnsigned<Floats>(), words)));
}

HWY_INLINE Vec second_values(Vec words) {
  return hn::And(words, hn::BitCast(kFloats, hn::Set(hn::RebindToUnsigned<Floats>(), 0xffff0000)));
}

// The right operand: panels of [steps, kPanelCols], which lie `pitch` words apart.
struct Panels {
  float* first;
  int64_t steps;
  int64_t pitch;
};

// Here a target has room for whole strips and whole vectors.
using Sums = TileTarget;

// Adds the product of a column of the strip and a row of the panel, which `take` makes into values of type T.
template <typename T, typename Layout, int kRows, int kVectors, typename Take>
HWY_INLINE void add_products(const float* strip, const float* panel, const Take& take, Vec (&tile)[kRows][kVectors]) {
  Vec right[kVectors];
  HWY_UNROLL(2) for (int v = 0; v < kVectors; ++v) right[v] = take(hn::Load(kFloats, panel + v * kLanes));
  HWY_UNROLL(12) for (int row = 0; row < kRows; ++row) {
    const Vec left = splat(strip[row * Layout::kRowPitch]);
    HWY_UNROLL(2) for (int v = 0; v < kVectors; ++v) tile[row][v] = multiply_add<T>(left, right[v], tile[row][v]);
  }
}

template <typename Layout, int kRows, int kVectors>
HWY_INLINE void add_step(const float* strip, const float* panel, Vec (&tile)[kRows][kVectors]) {
  if constexpr (kHasDot) {
    add_products<hwy::bfloat16_t, Layout>(strip, panel, [](Vec words) HWY_ATTR { return words; }, tile);
  } else {
    add_products<float, Layout>(
        strip + kBandFloats, panel, [](Vec words) HWY_ATTR { return second_values(words); }, tile);
    // There is no register in which to keep the words, so the compiler must load them again.
    HWY_FENCE;
    add_products<float, Layout>(strip, panel, [](Vec words) HWY_ATTR { return first_values(words); }, tile);
  }
}

template <typename Layout, int kRows, int kVectors>
HWY_INLINE void multiply_tile(const float* strip, const float* panel, int64_t steps, const Sums& sums,
                              Lookahead& ahead) {
  Vec tile[kRows][kVectors];
  HWY_UNROLL(12) for (int row = 0; row < kRows; ++row) {
    HWY_UNROLL(2) for (int v = 0; v < kVectors; ++v) tile[row][v] = splat(0);
  }
  for (; steps > 0; steps -= kStepsAtOnce) {
    HWY_UNROLL(4) for (int64_t step = 0; step < kStepsAtOnce; ++step) {
      if (step % 2 == 0) ahead.fetch_line();
      add_step<Layout>(strip + step * Layout::kStepPitch, panel + step * kPanelCols, tile);
    }
    strip += kStepsAtOnce * Layout::kStepPitch;
    panel += kStepsAtOnce * kPanelCols;
  }
  const bool adds = sums.write == Write::kAdd;
  const Vec scale = splat(sums.scale);
  float* to = sums.corner;
  const int64_t stride = sums.stride;
  HWY_UNROLL(12) for (int row = 0; row < kRows; ++row, to += stride) {
    HWY_UNROLL(2) for (int v = 0; v < kVectors; ++v) {
      const Vec old = adds ? hn::Load(kFloats, to + v * kLanes) : splat(0);
      hn::Store(hn::MulAdd(tile[row][v], scale, old), kFloats, to + v * kLanes);
    }
  }
}

template <typename Layout, int kRows = kTileRows>
HWY_NOINLINE HWY_FLATTEN void multiply_strip(const float* strip, Panels panels, Sums sums, Lookahead& ahead) {
  constexpr int kFewer = kRows - kTileRows / 3;
  if constexpr (kFewer > 0) {
    if (sums.rows <= kFewer) return multiply_strip<Layout, kFewer>(strip, panels, sums, ahead);
  }
  for (; sums.cols > kLanes; sums.cols -= kPanelCols, sums.corner += kPanelCols, panels.first += panels.pitch) {
    multiply_tile<Layout, kRows, kPanelVectors>(strip, panels.first, panels.steps, sums, ahead);
  }
  if (sums.cols > 0) multiply_tile<Layout, kRows, 1>(strip, panels.first, panels.steps, sums, ahead);
}

}  // namespace shardtune::ops::tuned::HWY_NAMESPACE::bf16
HWY_AFTER_NAMESPACE();

#endif
