// Reads a matrix by columns. Highway compiles this once per instruction set, so the guard toggles.
#if defined(SHARDTUNE_TRANSPOSE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDTUNE_TRANSPOSE_INL_H
#undef SHARDTUNE_TRANSPOSE_INL_H
#else
#define SHARDTUNE_TRANSPOSE_INL_H
#endif

#include "ops/tuned/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {

// Four elements from every fourth row, side by side. `stride` is in bytes.
template <typename Tag, typename T>
HWY_INLINE hn::Vec<Tag> load_quads(Tag tag, const T* first, int64_t stride) {
  if constexpr (hn::MaxLanes(Tag()) <= 4) {
    return hn::LoadU(tag, first);
  } else {
    const hn::Half<Tag> half;
    const auto* upper = reinterpret_cast<const T*>(reinterpret_cast<const char*>(first) + hn::MaxLanes(half) * stride);
    return hn::Combine(tag, load_quads(half, upper, stride), load_quads(half, first, stride));
  }
}

// The columns that are transposed at a time. bf16 is transposed in pairs, and widened afterwards.
template <typename T>
constexpr int64_t kColumnsPerStep = std::is_same_v<T, hwy::bfloat16_t> ? 8 : 4;

// Calls body(index, column) for each column of a tile [kLanes, kColumnsPerStep], in order.
template <typename T, typename Body>
HWY_INLINE void each_column(const T* corner, int64_t stride, const Body& body) {
  const hn::Repartition<uint64_t, Floats> halves;
  const hn::RebindToUnsigned<Floats> words;
  const auto load = [&](int64_t row) HWY_ATTR {
    const T* first = corner + row * stride;
    if constexpr (std::is_same_v<T, hwy::float16_t>) {
      return hn::PromoteTo(kFloats, load_quads(hn::Rebind<T, Floats>(), first, stride * sizeof(T)));
    } else {
      return load_quads(kFloats, reinterpret_cast<const float*>(first), stride * sizeof(T));
    }
  };
  const auto use = [&](int word, auto bits) HWY_ATTR {
    if constexpr (std::is_same_v<T, hwy::bfloat16_t>) {
      body(2 * word, hn::BitCast(kFloats, hn::ShiftLeft<16>(hn::BitCast(words, bits))));
      body(2 * word + 1, hn::BitCast(kFloats, hn::And(hn::BitCast(words, bits), hn::Set(words, 0xffff0000))));
    } else {
      body(word, hn::BitCast(kFloats, bits));
    }
  };
  const auto use_two = [&](int word, Vec ab, Vec cd) HWY_ATTR {
    use(word, hn::InterleaveLower(halves, hn::BitCast(halves, ab), hn::BitCast(halves, cd)));
    use(word + 1, hn::InterleaveUpper(halves, hn::BitCast(halves, ab), hn::BitCast(halves, cd)));
  };
  const Vec a = load(0);
  const Vec b = load(1);
  const Vec c = load(2);
  const Vec d = load(3);
  use_two(0, hn::InterleaveLower(kFloats, a, b), hn::InterleaveLower(kFloats, c, d));
  use_two(2, hn::InterleaveUpper(kFloats, a, b), hn::InterleaveUpper(kFloats, c, d));
}

}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
