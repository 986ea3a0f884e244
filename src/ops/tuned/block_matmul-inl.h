// The small matmuls inside attention and recurrences, whose operands stay in the first-level cache. A library call
// would cost as much as the matmul. Highway compiles this once per instruction set, so the guard toggles.
//
// Operands are arrays of 32-bit words, typed as float. A word is one fp32 value, or two bf16 values that are
// neighbours along the summed dimension, which is what the bf16 dot instruction multiplies.
#if defined(SHARDTUNE_BLOCK_MATMUL_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDTUNE_BLOCK_MATMUL_INL_H
#undef SHARDTUNE_BLOCK_MATMUL_INL_H
#else
#define SHARDTUNE_BLOCK_MATMUL_INL_H
#endif

#include <algorithm>

#include "ops/cpu.h"
#include "ops/kernels.h"
#include "ops/tuned/amx.h"
#include "ops/tuned/attention_tasks.h"
#include "ops/tuned/simd-inl.h"
#include "ops/tuned/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {

template <typename T>
constexpr int64_t kPerWord = 4 / sizeof(T);

// The left operand, read one word at a time and so in either orientation.
struct LeftWords {
  const float* words;
  int64_t row_stride;
  int64_t depth_stride;
};

template <typename Word>
struct Rows {
  Word* words;
  int64_t stride;
};

// kRowGroup rows by kVectors vectors of the result, held in registers over the whole depth.
template <typename T, int kVectors>
HWY_INLINE void register_tile(LeftWords a, Rows<const float> b, int64_t depth, Rows<float> out, Write write) {
  Vec sums[kRowGroup][kVectors];
  HWY_UNROLL(4) for (int row = 0; row < kRowGroup; ++row) {
    HWY_UNROLL(4) for (int v = 0; v < kVectors; ++v) {
      sums[row][v] = write == Write::kAdd ? hn::Load(kFloats, out.words + row * out.stride + v * kLanes) : splat(0);
    }
  }
  for (int64_t k = 0; k < depth; ++k, a.words += a.depth_stride, b.words += b.stride) {
    Vec right[kVectors];
    HWY_UNROLL(4) for (int v = 0; v < kVectors; ++v) right[v] = hn::Load(kFloats, b.words + v * kLanes);
    HWY_UNROLL(4) for (int row = 0; row < kRowGroup; ++row) {
      const Vec left = splat(a.words[row * a.row_stride]);
      HWY_UNROLL(4) for (int v = 0; v < kVectors; ++v) sums[row][v] = multiply_add<T>(left, right[v], sums[row][v]);
    }
  }
  HWY_UNROLL(4) for (int row = 0; row < kRowGroup; ++row) {
    HWY_UNROLL(4) for (int v = 0; v < kVectors; ++v) {
      hn::Store(sums[row][v], kFloats, out.words + row * out.stride + v * kLanes);
    }
  }
}

template <typename T, int kVectors>
HWY_INLINE void narrowest_tile(int64_t vectors, LeftWords a, Rows<const float> b, int64_t depth, Rows<float> out,
                               Write write) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return narrowest_tile<T, kVectors - 1>(vectors, a, b, depth, out, write);
  }
  register_tile<T, kVectors>(a, b, depth, out, write);
}

// AMX reads the left operand by rows. One that lies otherwise is in a block of scores, whose rest may be read too.
inline void block_matmul_on_amx(TileMatmul call, int64_t depth_stride) {
  constexpr int64_t kRowWords = kAttentionBlock / 2;
  HWY_ALIGN float by_rows[kAttentionBlock * kRowWords];
  if (depth_stride != 1) {
    for (int64_t step = 0; step < call.steps; step += kLanes) {
      for (int64_t row = 0; row < call.rows; row += kColumnsPerStep<float>) {
        each_column(call.left + step * depth_stride + row, depth_stride, [&](int index, Vec words) HWY_ATTR {
          hn::Store(words, kFloats, by_rows + (row + index) * kRowWords + step);
        });
      }
    }
    call.left = by_rows;
    call.left_stride = kRowWords;
  }
  multiply_on_amx(call);
}

// On a block whose first key is its first query, the causal mask makes half of the scores count for nothing. This says
// what the keys and the queries are to a matmul on such a block, so that it can leave that half out.
enum class Diagonal : uint8_t { kNo, kKeysByQueries, kQueriesOverKeys, kKeysOverQueries };

// out [rows, cols] = a [rows, depth] b [depth, cols], with `depth` counted in values. `rows` and `depth` are multiples
// of kRowGroup, and `cols` of kColumnGroup.
template <typename T>
HWY_NOINLINE void block_matmul(LeftWords a, Rows<const float> b, Rows<float> out, int64_t rows, int64_t cols,
                               int64_t depth, Write write, Diagonal diagonal) {
  // AMX has no need to leave out the masked half, whose factors are zeros or whose results are hidden.
  if (HWY_TARGET == HWY_AVX3_SPR && kPerWord<T> == 2 && has_amx()) {
    return block_matmul_on_amx(
        {a.words, a.row_stride, b.words, b.stride, out.words, out.stride, rows, cols, depth / 2, write},
        a.depth_stride);
  }
  // AVX-512 has 32 registers, and the narrower sets 16, of which a multiplication without a fused add takes one more.
  constexpr int64_t kWidest = kLanes == 16 ? 4 : kLanes == 8 && kPerWord<T> == 1 ? 3 : 2;
  for (int64_t col = 0, vectors = 0; col < cols; col += vectors * kLanes) {
    const int64_t remaining = (cols - col) / kLanes;
    vectors = kWidest == 3 && remaining == 4 ? 2 : std::min(kWidest, remaining);
    for (int64_t row = 0; row < rows; row += kRowGroup) {
      const int64_t begin = diagonal == Diagonal::kKeysOverQueries ? row / kPerWord<T> : 0;
      int64_t end = (diagonal == Diagonal::kQueriesOverKeys ? std::min(depth, row + kRowGroup) : depth) / kPerWord<T>;
      if (diagonal == Diagonal::kKeysByQueries && row >= col + vectors * kLanes) end = 0;
      const LeftWords left{a.words + row * a.row_stride + begin * a.depth_stride, a.row_stride, a.depth_stride};
      const Rows<const float> right{b.words + begin * b.stride + col, b.stride};
      const Rows<float> result{out.words + row * out.stride + col, out.stride};
      narrowest_tile<T, kWidest>(vectors, left, right, end - begin, result, write);
    }
  }
}

// Stores a vector from each of rows `row` and `row + 1`, for a matmul that sums over the rows.
template <typename T>
HWY_INLINE void store_row_pair(Vec even, Vec odd, int64_t row, Rows<float> out) {
  if constexpr (std::is_same_v<T, float>) {
    hn::Store(even, kFloats, out.words + row * out.stride);
    hn::Store(odd, kFloats, out.words + (row + 1) * out.stride);
  } else {
    const hn::RebindToUnsigned<Floats> words;
    const auto half_ulp = hn::Set(words, 0x8000);
    const auto low = hn::ShiftRight<16>(hn::Add(hn::BitCast(words, even), half_ulp));
    const auto pair = hn::OrAnd(low, hn::Add(hn::BitCast(words, odd), half_ulp), hn::Set(words, 0xffff0000));
    hn::Store(hn::BitCast(kFloats, pair), kFloats, out.words + row / 2 * out.stride);
  }
}

// The three ways to lay out one head's [rows, head_dim] as an operand. Each fills `padded_rows` rows of
// `padded_width(head_dim)` values, with zeros beyond the head.

// As the left operand of a matmul that sums over the head's width.
template <typename T>
HWY_INLINE LeftWords pack_rows(const Matrix& head, int64_t padded_rows, float* out) {
  const int64_t stride = padded_width(head.cols) / kPerWord<T>;
  if (head.cols % kColumnGroup != 0) std::fill_n(out, head.rows * stride, 0.0F);
  for (int64_t row = 0; row < head.rows; ++row) {
    hwy::CopyBytes(head.row<T>(row), out + row * stride, head.cols * sizeof(T));
  }
  std::fill(out + head.rows * stride, out + padded_rows * stride, 0.0F);
  return {out, stride, 1};
}

// Transposed, as the right operand of such a matmul. At most kAttentionBlock rows.
template <typename T>
HWY_INLINE Rows<const float> pack_columns(const Matrix& head, int64_t padded_rows, float* out) {
  const int64_t words = head.cols / kPerWord<T>;
  if (head.cols % kColumnGroup != 0 || head.rows < padded_rows) {
    std::fill_n(out, padded_width(head.cols) / kPerWord<T> * kAttentionBlock, 0.0F);
  }
  const hn::Full128<float> quad;
  const hn::Full128<uint64_t> halves;
  const auto words_of = [&](int64_t row) HWY_ATTR { return reinterpret_cast<const float*>(head.row<T>(row)); };
  const int64_t whole_rows = head.rows / 4 * 4;
  const int64_t whole_words = words / 4 * 4;
  for (int64_t row = 0; row < whole_rows; row += 4) {
    for (int64_t word = 0; word < whole_words; word += 4) {
      const auto a = hn::LoadU(quad, words_of(row) + word);
      const auto b = hn::LoadU(quad, words_of(row + 1) + word);
      const auto c = hn::LoadU(quad, words_of(row + 2) + word);
      const auto d = hn::LoadU(quad, words_of(row + 3) + word);
      const auto store_two = [&](auto ab, auto cd, float* to) HWY_ATTR {
        const auto left = hn::BitCast(halves, ab);
        const auto right = hn::BitCast(halves, cd);
        hn::Store(hn::BitCast(quad, hn::InterleaveLower(halves, left, right)), quad, to);
        hn::Store(hn::BitCast(quad, hn::InterleaveUpper(halves, left, right)), quad, to + kAttentionBlock);
      };
      float* const corner = out + word * kAttentionBlock + row;
      store_two(hn::InterleaveLower(quad, a, b), hn::InterleaveLower(quad, c, d), corner);
      store_two(hn::InterleaveUpper(quad, a, b), hn::InterleaveUpper(quad, c, d), corner + 2 * kAttentionBlock);
    }
  }
  for (int64_t row = 0; row < head.rows; ++row) {
    for (int64_t word = row < whole_rows ? whole_words : 0; word < words; ++word) {
      hwy::CopyBytes<4>(words_of(row) + word, out + word * kAttentionBlock + row);
    }
  }
  return {out, kAttentionBlock};
}

// As the right operand of a matmul that sums over the rows.
template <typename T>
HWY_INLINE Rows<const float> pack_row_pairs(const Matrix& head, int64_t padded_rows, float* out) {
  const int64_t width = padded_width(head.cols);
  if (head.cols != width) std::fill_n(out, padded_rows / kPerWord<T> * width, 0.0F);
  for (int64_t row = 0; row < padded_rows; row += 2) {
    each_vector(head.cols, [&](auto at) HWY_ATTR {
      const Vec even = row < head.rows ? at.load(head.row<T>(row)) : splat(0);
      const Vec odd = row + 1 < head.rows ? at.load(head.row<T>(row + 1)) : splat(0);
      store_row_pair<T>(even, odd, row, {out + at.offset, width});
    });
  }
  return {out, width};
}

// Scores of one key against a vector of queries, with -infinity where the key lies ahead of the query.
// `lead` is the key's position less that of the vector's first query.
HWY_INLINE Vec hide_future(Vec scores, int64_t lead) {
  if (lead <= 0) return scores;
  return hn::IfThenElse(hn::FirstN(kFloats, std::min(lead, kLanes)), hn::Neg(hn::Inf(kFloats)), scores);
}

// Caps a block of raw scores [keys, queries] and hides those behind the window, if the call has either. `lead` is the
// first key's position less the first query's. Tells `on_capped` each vector's offset and the cap's slope there.
template <typename OnCapped>
HWY_INLINE void limit_scores(const Attention& call, float* scores, int64_t keys, int64_t queries, int64_t lead,
                             const OnCapped& on_capped) {
  const bool hides = call.window > 0 && lead + call.window < queries;
  if (call.score_cap == 0 && !hides) return;
  for (int64_t key = 0; key < keys; ++key) {
    for (int64_t query = 0; query < queries; query += kLanes) {
      const WholeVector at{key * kAttentionBlock + query};
      Vec raw = at.load(scores);
      if (call.score_cap != 0) {
        const Vec squashed = tanh(hn::Mul(raw, splat(call.scale / call.score_cap)));
        raw = hn::Mul(squashed, splat(call.score_cap / call.scale));
        on_capped(at, query, hn::NegMulAdd(squashed, squashed, splat(1)));
      }
      const int64_t seeing = hides ? std::clamp<int64_t>(lead + key + call.window - query, 0, kLanes) : kLanes;
      at.store(hn::IfThenElse(hn::FirstN(kFloats, seeing), raw, hn::Neg(hn::Inf(kFloats))), scores);
    }
  }
}

}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
