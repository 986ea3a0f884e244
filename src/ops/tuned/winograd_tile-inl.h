// Four rows times a panel of fp32, in three quarters of the multiplications. For AVX2 only.
//
// Winograd's identity makes two terms of a dot product out of one multiplication and two additions:
//
//   a0 b0 + a1 b1 = (b1 + a0) (b0 + a1) - a0 a1 - b0 b1 = -(b1 - a0) (b0 - a1) + a0 a1 + b0 b1
//
// The last two products belong to a row or to a column alone, and are summed once, in packing, as its `correction`.
// Of each eight terms, 0 and 1 take the first form and 4 and 5 the second, so that the corrections stay small even if
// all values have one sign. The other four are plain, since with more pairs the loads would bound the loop.
//
// The sum b + a rounds away whichever is much the smaller, so each row and column is first divided by a power of two
// near its norm. That is exact, and nothing passes from one row or column to another.
#if defined(SHARDTUNE_WINOGRAD_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDTUNE_WINOGRAD_TILE_INL_H
#undef SHARDTUNE_WINOGRAD_TILE_INL_H
#else
#define SHARDTUNE_WINOGRAD_TILE_INL_H
#endif

#include "ops/tuned/panel-inl.h"

#if HWY_TARGET == HWY_AVX2

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE::winograd {

// Eight sums, four vectors of the panel and four to work in fill the registers.
constexpr int64_t kTileRows = 4;
// Depths are padded with zeros to a multiple of this.
constexpr int64_t kGroup = 8;

// A strip is its rows' corrections and scales, in a cache line, and then [depth / kGroup, kTileRows, kGroup].
constexpr int64_t kStripHeader = 16;
constexpr int64_t strip_floats(int64_t depth) { return kStripHeader + kTileRows * depth; }

// A panel is [depth, kPanelCols], and then its columns' corrections and scales.
constexpr int64_t panel_rows(int64_t depth) { return depth + 2; }

// The largest of some sizes, and their sum. The geometric mean of the two is near the norm, and squares nothing.
struct Sizes {
  HWY_INLINE void add(Vec values) { merge({hn::Abs(values), hn::Abs(values)}); }
  HWY_INLINE void merge(const Sizes& other) {
    largest = hn::Max(largest, other.largest);
    sum = hn::Add(sum, other.sum);
  }
  HWY_INLINE Sizes of_lanes() const { return {hn::MaxOfLanes(kFloats, largest), hn::SumOfLanes(kFloats, sum)}; }

  Vec largest{};
  Vec sum{};
};

// A power of two near the norm. It is zero if that is zero or subnormal, so that the result is too.
struct Scale {
  explicit HWY_INLINE Scale(const Sizes& sizes) {
    constexpr int kMantissaBits = 23;
    const hn::RebindToUnsigned<Floats> words;
    const auto both = hn::Add(hn::BitCast(words, sizes.largest), hn::BitCast(words, sizes.sum));
    // With a higher exponent, the inverse would not be normal.
    const auto exponent = hn::Min(hn::ShiftRight<kMantissaBits + 1>(both), hn::Set(words, 253));
    value = hn::BitCast(kFloats, hn::ShiftLeft<kMantissaBits>(exponent));
    inverse = hn::BitCast(kFloats, hn::ShiftLeft<kMantissaBits>(hn::Sub(hn::Set(words, 254), exponent)));
  }

  Vec value;
  Vec inverse;
};

// `source` is [at most kTileRows, depth]. Its last row stands in for any that are missing.
HWY_INLINE void pack_strip(const Matrix& source, float* strip) {
  const float* rows[kTileRows];
  Sizes sizes[kTileRows];
  HWY_UNROLL(4) for (int64_t row = 0; row < kTileRows; ++row) {
    rows[row] = source.row<float>(std::min(row, source.rows - 1));
  }
  const int64_t ahead = 2 * kTileRows * source.stride;
  each_vector(source.cols, [&](auto at) HWY_ATTR {
    HWY_UNROLL(4) for (int64_t row = 0; row < kTileRows; ++row) {
      sizes[row].add(at.load(rows[row]));
      hwy::Prefetch(rows[row] + ahead + at.offset);
    }
  });
  Vec inverses[kTileRows];
  Vec products[kTileRows];
  HWY_UNROLL(4) for (int64_t row = 0; row < kTileRows; ++row) {
    const Scale scale(sizes[row].of_lanes());
    strip[kTileRows + row] = hn::GetLane(scale.value);
    inverses[row] = scale.inverse;
    products[row] = splat(0);
  }
  each_vector(source.cols, [&](auto at) HWY_ATTR {
    HWY_UNROLL(4) for (int64_t row = 0; row < kTileRows; ++row) {
      const Vec values = hn::Mul(at.load(rows[row]), inverses[row]);
      hn::Store(values, kFloats, strip + kStripHeader + at.offset * kTileRows + row * kGroup);
      products[row] = hn::MulAdd(values, hn::Reverse2(kFloats, values), products[row]);
    }
  });
  HWY_UNROLL(4) for (int64_t row = 0; row < kTileRows; ++row) {
    strip[row] = hn::ExtractLane(products[row], 4) - hn::GetLane(products[row]);
  }
}

// Scales what pack_panels laid out, and writes the panel's last two rows.
HWY_INLINE void finish_panel(float* panel, int64_t depth) {
  for (int64_t lane = 0; lane < kPanelCols; lane += kLanes) {
    float* const end = panel + depth * kPanelCols + lane;
    Sizes sizes[4];
    for (const float* at = panel + lane; at < end; at += 4 * kPanelCols) {
      HWY_UNROLL(4) for (int64_t k = 0; k < 4; ++k) sizes[k].add(hn::Load(kFloats, at + k * kPanelCols));
    }
    HWY_UNROLL(3) for (int64_t k = 1; k < 4; ++k) sizes[0].merge(sizes[k]);
    const Scale scale(sizes[0]);
    Vec added = splat(0);
    Vec subtracted = splat(0);
    for (float* at = panel + lane; at < end; at += kGroup * kPanelCols) {
      Vec values[kGroup];
      HWY_UNROLL(8) for (int64_t k = 0; k < kGroup; ++k) {
        values[k] = hn::Mul(hn::Load(kFloats, at + k * kPanelCols), scale.inverse);
        hn::Store(values[k], kFloats, at + k * kPanelCols);
      }
      added = hn::MulAdd(values[0], values[1], added);
      subtracted = hn::MulAdd(values[4], values[5], subtracted);
    }
    hn::Store(hn::Sub(subtracted, added), kFloats, end);
    hn::Store(scale.value, kFloats, end + kPanelCols);
  }
}

// The loop keeps the multipliers and the loads busy in every cycle, and needs all 16 registers. A compiler adds moves
// to it and changes its order, which loses a third of the gain.
HWY_INLINE void add_terms(const float* a, const float* b, int64_t depth, Vec (&sums)[kTileRows][kPanelVectors]) {
  const float* const end = b + depth * kPanelCols;
  asm(R"(
    .macro term_of_row k, row, left, right
      vbroadcastss 32*\row+4*\k(%[a]), %%ymm12
      vfmadd231ps %%ymm12, %%ymm8, \left
      vfmadd231ps %%ymm12, %%ymm9, \right
    .endm
    .macro term k
      vmovaps 64*\k(%[b]), %%ymm8
      vmovaps 64*\k+32(%[b]), %%ymm9
      term_of_row \k, 0, %0, %1
      term_of_row \k, 1, %2, %3
      term_of_row \k, 2, %4, %5
      term_of_row \k, 3, %6, %7
    .endm
    .macro pair_of_row k, join, accumulate, row, left, right
      vbroadcastss 32*\row+4*\k(%[a]), %%ymm12
      vbroadcastss 32*\row+4*\k+4(%[a]), %%ymm13
      \join %%ymm12, %%ymm10, %%ymm14
      \join %%ymm13, %%ymm8, %%ymm15
      \accumulate %%ymm14, %%ymm15, \left
      \join %%ymm12, %%ymm11, %%ymm12
      \join %%ymm13, %%ymm9, %%ymm13
      \accumulate %%ymm12, %%ymm13, \right
    .endm
    .macro pair k, join, accumulate
      vmovaps 64*\k(%[b]), %%ymm8
      vmovaps 64*\k+32(%[b]), %%ymm9
      vmovaps 64*\k+64(%[b]), %%ymm10
      vmovaps 64*\k+96(%[b]), %%ymm11
      pair_of_row \k, \join, \accumulate, 0, %0, %1
      pair_of_row \k, \join, \accumulate, 1, %2, %3
      pair_of_row \k, \join, \accumulate, 2, %4, %5
      pair_of_row \k, \join, \accumulate, 3, %6, %7
    .endm
    .p2align 6
    1:
      pair 0, vaddps, vfmadd231ps
      term 2
      term 3
      pair 4, vsubps, vfnmadd231ps
      term 6
      term 7
      add $128, %[a]
      add $512, %[b]
      cmp %[end], %[b]
      jb 1b
    .purgem term_of_row
    .purgem term
    .purgem pair_of_row
    .purgem pair
  )"
      : "+x"(sums[0][0].raw), "+x"(sums[0][1].raw), "+x"(sums[1][0].raw), "+x"(sums[1][1].raw), "+x"(sums[2][0].raw),
        "+x"(sums[2][1].raw), "+x"(sums[3][0].raw), "+x"(sums[3][1].raw), [a] "+&r"(a), [b] "+&r"(b)
      : [end] "r"(end)
      : "xmm8", "xmm9", "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15", "cc", "memory");
}

HWY_INLINE void multiply_tile(const float* strip, const float* panel, int64_t depth, const TileTarget& target) {
  const float* const corrections = panel + depth * kPanelCols;
  const float* const scales = corrections + kPanelCols;
  Vec sums[kTileRows][kPanelVectors];
  HWY_UNROLL(4) for (int64_t row = 0; row < kTileRows; ++row) {
    HWY_UNROLL(2) for (int64_t v = 0; v < kPanelVectors; ++v) {
      sums[row][v] = hn::Add(splat(strip[row]), hn::Load(kFloats, corrections + v * kLanes));
    }
  }
  target.prefetch<kTileRows>();
  add_terms(strip + kStripHeader, panel, depth, sums);
  HWY_UNROLL(4) for (int64_t row = 0; row < kTileRows; ++row) {
    HWY_UNROLL(2) for (int64_t v = 0; v < kPanelVectors; ++v) {
      const Vec in_row_units = hn::Mul(sums[row][v], hn::Load(kFloats, scales + v * kLanes));
      sums[row][v] = hn::Mul(in_row_units, splat(strip[kTileRows + row]));
    }
  }
  target.store(sums);
}

}  // namespace shardtune::ops::tuned::HWY_NAMESPACE::winograd
HWY_AFTER_NAMESPACE();

#endif
#endif
