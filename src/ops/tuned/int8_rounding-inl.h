// Rounds operands as ops/int8.h says. Highway compiles this once per instruction set, so the guard toggles.
#if defined(SHARDTUNE_INT8_ROUNDING_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDTUNE_INT8_ROUNDING_INL_H
#undef SHARDTUNE_INT8_ROUNDING_INL_H
#else
#define SHARDTUNE_INT8_ROUNDING_INL_H
#endif

#include "ops/tuned/int8_tile-inl.h"
#include "ops/tuned/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {

// Of magnitudes, by their bits. Unlike Max it keeps a NaN, which then reaches the result through the scale.
template <typename V>
HWY_INLINE V larger(V a, V b) {
  const hn::DFromV<V> floats;
  const hn::RebindToSigned<decltype(floats)> ints;
  return hn::BitCast(floats, hn::Max(hn::BitCast(ints, a), hn::BitCast(ints, b)));
}

HWY_INLINE Vec cut_magnitude(Vec values) {
  return larger(hn::And(values, hn::BitCast(kFloats, hn::Set(kInts, int8::kMagnitudeBits))),
                splat(int8::kLeastMagnitude));
}

template <typename V>
HWY_INLINE V extent_of(V largest, V squares, float norm_limit) {
  const hn::DFromV<V> floats;
  const V by_norm = hn::Mul(hn::Sqrt(squares), hn::Set(floats, int8::kLimit / norm_limit));
  return larger(larger(largest, hn::Set(floats, int8::kLeastExtent)), by_norm);
}

// Part of the way to a block's extent. A weight's squares are apart for the first and the second of two neighbours.
struct Bounds {
  Vec largest;
  Vec squares[2];
};

// Joins leaf(k) for every kStep-th k of a block from `first` on, in the order that the sums of squares must have.
template <int64_t kStep, typename Leaf>
HWY_INLINE Bounds fold_block(int64_t first, const Leaf& leaf) {
  if constexpr (kStep == int8::kBlock) {
    return leaf(first);
  } else {
    const Bounds a = fold_block<2 * kStep>(first, leaf);
    const Bounds b = fold_block<2 * kStep>(first + kStep, leaf);
    return {larger(a.largest, b.largest), {hn::Add(a.squares[0], b.squares[0]), hn::Add(a.squares[1], b.squares[1])}};
  }
}

// Goes on across the lanes, for a block of activations.
template <typename V>
HWY_INLINE float extent_across(V largest, V squares) {
  const hn::DFromV<V> floats;
  if constexpr (hn::MaxLanes(floats) > 4) {
    const hn::Half<decltype(floats)> half;
    return extent_across(larger(hn::LowerHalf(half, largest), hn::UpperHalf(half, largest)),
                         hn::Add(hn::LowerHalf(half, squares), hn::UpperHalf(half, squares)));
  } else {
    const V halves = extent_of(larger(largest, hn::Reverse2(floats, largest)),
                               hn::Add(squares, hn::Reverse2(floats, squares)), int8::kActivationNorm);
    return hn::GetLane(larger(halves, hn::Reverse(floats, halves)));
  }
}

// Of values that are in range, or else make the scale infinite or NaN.
HWY_INLINE IntVec codes_of(Vec values, Vec factor) { return hn::NearestInt(hn::Mul(values, factor)); }

// More rows would evict each other from the nearest cache between the two passes, if their stride is whole pages.
constexpr int64_t kRowsRoundedTogether = std::min<int64_t>(kTileRows, 8);

// `values` has a block of each of those rows of the tile. All the extents come first, so that their roots and quotients
// overlap.
inline HWY_FLATTEN void round_activations(const float* values, int64_t stride, Span rows, ActivationBlock& block) {
  float factors[kTileRows];
  for (int64_t row = rows.first; row < rows.end(); ++row) {
    const Bounds bounds = fold_block<kLanes>(0, [&](int64_t k) HWY_ATTR {
      const Vec magnitude = cut_magnitude(hn::LoadU(kFloats, values + (row - rows.first) * stride + k));
      return Bounds{magnitude, {hn::Mul(magnitude, magnitude), splat(0)}};
    });
    const float extent = extent_across(bounds.largest, bounds.squares[0]);
    factors[row] = int8::kLimit / extent;
    block.scales[row] = extent / int8::kLimit;
  }
  for (int64_t row = rows.first; row < rows.end(); ++row, values += stride) {
    prefetch_bytes(values + kRowsRoundedTogether * stride, int8::kBlock * sizeof(float));
    const Vec factor = splat(factors[row]);
    const auto codes = [&](int64_t k) HWY_ATTR { return codes_of(hn::LoadU(kFloats, values + k), factor); };
    HWY_UNROLL(4) for (int64_t k = 0; k < int8::kBlock; k += 4 * kLanes) {
      const auto narrow =
          hn::OrderedDemote2To(kBytes, hn::OrderedDemote2To(kShorts, codes(k), codes(k + kLanes)),
                               hn::OrderedDemote2To(kShorts, codes(k + 2 * kLanes), codes(k + 3 * kLanes)));
      hn::StoreU(hn::BitCast(kInts, hn::Xor(narrow, hn::Set(kBytes, -kBias))), kInts, block.words[row] + k / 4);
    }
    set_activation_offset(block, row);
  }
}

inline void round_rows(const Matrix& tile, Span rows, ActivationBlock* blocks) {
  const int64_t whole = tile.cols / int8::kBlock;
  for (int64_t block = 0; block < whole; ++block)
    round_activations(tile.row<float>(rows.first) + block * int8::kBlock, tile.stride, rows, blocks[block]);
  if (tile.cols % int8::kBlock == 0) return;
  float padded[kRowsRoundedTogether][int8::kBlock] = {};
  for (int64_t row = 0; row < rows.count; ++row)
    std::copy_n(tile.row<float>(rows.first + row) + whole * int8::kBlock, tile.cols % int8::kBlock, padded[row]);
  round_activations(padded[0], int8::kBlock, rows, blocks[whole]);
}

// Rows past the end of `tile` get a scale of zero.
inline void round_tile(const Matrix& tile, ActivationBlock* blocks) {
  if (tile.rows < kTileRows) std::fill_n(blocks, ceil_div(tile.cols, int8::kBlock), ActivationBlock{});
  for (int64_t first = 0; first < tile.rows; first += kRowsRoundedTogether)
    round_rows(tile, {first, std::min(kRowsRoundedTogether, tile.rows - first)}, blocks);
}

// `panel` is [int8::kBlock, kPanelCols].
inline HWY_NOINLINE HWY_FLATTEN void round_weights(const float* panel, WeightBlock& block) {
  const auto weight = [&](int64_t k, int64_t lane)
                          HWY_ATTR { return hn::Load(kFloats, panel + k * kPanelCols + lane); };
  Vec factors[kPanelVectors];
  for (int64_t lane = 0; lane < kPanelCols; lane += kLanes) {
    Vec largest = splat(0);
    Vec squares = splat(0);
    for (int64_t first = 0; first < 4; first += 2) {
      const Bounds half = fold_block<4>(first, [&](int64_t k) HWY_ATTR {
        const Vec a = cut_magnitude(weight(k, lane));
        const Vec b = cut_magnitude(weight(k + 1, lane));
        return Bounds{hn::Add(a, b), {hn::Mul(a, a), hn::Mul(b, b)}};
      });
      largest = larger(largest, half.largest);
      squares = larger(squares, hn::Add(half.squares[0], half.squares[1]));
    }
    const Vec extent = extent_of(largest, squares, int8::kWeightNorm);
    factors[lane / kLanes] = hn::Div(splat(int8::kLimit), extent);
    hn::Store(hn::Div(extent, splat(int8::kLimit)), kFloats, block.scales + lane);
  }
  // With the bias no code is negative, and none borrows from the next.
  const IntVec biases = hn::BitCast(kInts, hn::Set(kUnsignedBytes, kBias));
  for (int64_t lane = 0; lane < kPanelCols; lane += kLanes) {
    const auto code = [&](int64_t k) HWY_ATTR { return codes_of(weight(k, lane), factors[lane / kLanes]); };
    auto sums = hn::Zero(kShorts);
    HWY_UNROLL(4) for (int64_t k = 0; k < int8::kBlock; k += 4) {
      const IntVec low = hn::Add(hn::Add(biases, code(k)), hn::ShiftLeft<8>(code(k + 1)));
      const IntVec high = hn::Add(hn::ShiftLeft<16>(code(k + 2)), hn::ShiftLeft<24>(code(k + 3)));
      const IntVec biased = hn::Add(low, high);
      const IntVec word = hn::Xor(biased, biases);
      sums = hn::Add(sums, hn::SatWidenMulPairwiseAdd(kShorts, hn::Set(kUnsignedBytes, 1), hn::BitCast(kBytes, word)));
      hn::Store(kOnAmx ? biased : word, kInts, block.words[k / 4] + lane);
    }
    hn::Store(weight_offsets(hn::BitCast(kInts, sums)), kInts, block.offsets + lane);
  }
}

// The two ways to widen a whole block of a panel, from `corner` in a weight [inputs, outputs] or the reverse. Each
// asks for the memory that the next one in its direction will read.
template <typename T>
HWY_INLINE void widen_rows(const T* corner, int64_t stride, float* panel) {
  HWY_UNROLL(4) for (int64_t k = 0; k < int8::kBlock; ++k, corner += stride) {
    prefetch_bytes(corner + int8::kBlock * stride, kPanelCols * sizeof(T));
    HWY_UNROLL(2)
    for (int64_t lane = 0; lane < kPanelCols; lane += kLanes)
      hn::Store(WholeVector{lane}.load(corner), kFloats, panel + k * kPanelCols + lane);
  }
}

template <typename T>
HWY_INLINE void widen_columns(const T* corner, int64_t stride, float* panel) {
  for (int64_t lane = 0; lane < kPanelCols; lane += kLanes, corner += kLanes * stride) {
    for (int64_t row = 0; row < kLanes; ++row)
      prefetch_bytes(corner + (kPanelCols + row) * stride, int8::kBlock * sizeof(T));
    for (int64_t k = 0; k < int8::kBlock; k += kColumnsPerStep<T>) {
      each_column(corner + k, stride, [&](int index, Vec column) HWY_ATTR {
        hn::Store(column, kFloats, panel + (k + index) * kPanelCols + lane);
      });
    }
  }
}

inline HWY_FLATTEN void widen_whole_block(const Operand& b, int64_t k, int64_t col, float* panel) {
  with_weight_type(b.matrix.type, [&]<typename T>(T) HWY_ATTR {
    if (b.transposed) return widen_columns(b.matrix.row<T>(col) + k, b.matrix.stride, panel);
    widen_rows(b.matrix.row<T>(k) + col, b.matrix.stride, panel);
  });
}

// Rounds b[depth, cols], in the order in which it lies in memory. Leaves the blocks of each panel together.
inline void round_panels(const Operand& b, Span depth, Span cols, WeightBlock* rounded) {
  const int64_t blocks = ceil_div(depth.count, int8::kBlock);
  const int64_t panels = ceil_div(cols.count, kPanelCols);
  HWY_ALIGN float wide[int8::kBlock * kPanelCols];
  for (int64_t i = 0; i < blocks * panels; ++i) {
    const int64_t block = b.transposed ? i % blocks : i / panels;
    const int64_t panel = b.transposed ? i / blocks : i % panels;
    const int64_t k = depth.first + block * int8::kBlock;
    const int64_t col = cols.first + panel * kPanelCols;
    if (k + int8::kBlock <= depth.end() && col + kPanelCols <= cols.end()) {
      widen_whole_block(b, k, col, wide);
    } else {
      pack_panels(b, {k, std::min(int8::kBlock, depth.end() - k)}, {col, std::min(kPanelCols, cols.end() - col)},
                  int8::kBlock, wide);
    }
    round_weights(wide, rounded[panel * blocks + block]);
  }
}

}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
