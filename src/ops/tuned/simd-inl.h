// What the vector kernels share. Highway compiles each of them once per instruction set, so this guard toggles.
#if defined(SHARDTUNE_SIMD_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDTUNE_SIMD_INL_H
#undef SHARDTUNE_SIMD_INL_H
#else
#define SHARDTUNE_SIMD_INL_H
#endif

#include <hwy/highway.h>

#include "ops/kernels.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vec = hn::Vec<Floats>;
constexpr Floats kFloats;
constexpr int64_t kLanes = hn::MaxLanes(kFloats);

HWY_INLINE Vec splat(float value) { return hn::Set(kFloats, value); }

// Loads and stores one whole vector of fp32 at `offset`, whatever the type in memory.
struct WholeVector {
  int64_t offset;

  template <typename T>
  HWY_INLINE Vec load(const T* row) const {
    if constexpr (std::is_same_v<T, float>) {
      return hn::LoadU(kFloats, row + offset);
    } else {
      return hn::PromoteTo(kFloats, hn::LoadU(hn::Rebind<T, Floats>(), row + offset));
    }
  }

  template <typename T>
  HWY_INLINE void store(Vec values, T* row) const {
    if constexpr (std::is_same_v<T, float>) {
      hn::StoreU(values, kFloats, row + offset);
    } else {
      const hn::Rebind<T, Floats> narrow;
      hn::StoreU(hn::DemoteTo(narrow, values), narrow, row + offset);
    }
  }

  HWY_INLINE Vec pad_with(Vec values, Vec /*padding*/) const { return values; }
};

// The same for the end of a row. Lanes past it load as zero.
struct PartVector {
  int64_t offset;
  size_t count;

  template <typename T>
  HWY_INLINE Vec load(const T* row) const {
    T lanes[kLanes] = {};
    hwy::CopyBytes(row + offset, lanes, count * sizeof(T));
    return WholeVector{0}.load(lanes);
  }

  template <typename T>
  HWY_INLINE void store(Vec values, T* row) const {
    T lanes[kLanes];
    WholeVector{0}.store(values, lanes);
    hwy::CopyBytes(lanes, row + offset, count * sizeof(T));
  }

  HWY_INLINE Vec pad_with(Vec values, Vec padding) const {
    return hn::IfThenElse(hn::FirstN(kFloats, count), values, padding);
  }
};

// Calls body(at) for each vector of a row, where `at` is one of the two above.
template <typename Body>
HWY_INLINE void each_vector(int64_t length, const Body& body) {
  int64_t offset = 0;
  for (; offset + kLanes <= length; offset += kLanes) body(WholeVector{offset});
  if (offset < length) body(PartVector{offset, static_cast<size_t>(length - offset)});
}

// Calls body(T()) with the C++ type of an activation.
template <typename Body>
HWY_INLINE void with_activation_type(DType type, const Body& body) {
  if (type == DType::kF32) return body(float());
  body(hwy::bfloat16_t());
}

// Likewise for a stored weight.
template <typename Body>
HWY_INLINE void with_weight_type(DType type, const Body& body) {
  if (type == DType::kF16) return body(hwy::float16_t());
  with_activation_type(type, body);
}

// e^x within 3 ulp, for x up to 88. Highway's own Exp turns NaN into zero, which would hide a diverged run.
// Results under e^-80 are zero, so that no subnormal slows the matmuls that follow.
HWY_INLINE Vec exp(Vec x) {
  // Adding 1.5 * 2^23 rounds to an integer n, which it leaves in the low bits. The 127 is the exponent's bias.
  const Vec shifter = splat(0x1.8p23F + 127);
  const Vec shifted = hn::MulAdd(x, splat(1.44269504F), shifter);
  const Vec n = hn::Sub(shifted, shifter);
  // x - n ln 2, with ln 2 in two parts of which the first multiplies exactly.
  const Vec r = hn::NegMulAdd(n, splat(-2.12194440e-4F), hn::NegMulAdd(n, splat(0.693359375F), x));
  Vec series = hn::MulAdd(splat(1.0F / 720), r, splat(1.0F / 120));
  series = hn::MulAdd(series, r, splat(1.0F / 24));
  series = hn::MulAdd(series, r, splat(1.0F / 6));
  series = hn::MulAdd(series, r, splat(0.5F));
  series = hn::MulAdd(series, r, splat(1));
  series = hn::MulAdd(series, r, splat(1));
  const Vec power = hn::BitCast(kFloats, hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Floats>(), shifted)));
  return hn::IfThenZeroElse(hn::Lt(x, splat(-80)), hn::Mul(series, power));
}

// A NaN is dropped by the clamp, and must come back by way of a product with x.
HWY_INLINE Vec sigmoid(Vec x) { return hn::Div(splat(1), hn::Add(splat(1), exp(hn::Min(hn::Neg(x), splat(80))))); }

// sum + a b, for words that are one fp32 value or two bf16 values, whose products are both added.
template <typename T>
HWY_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
  if constexpr (std::is_same_v<T, float>) {
    return hn::MulAdd(a, b, sum);
  } else {
    const hn::Repartition<hwy::bfloat16_t, Floats> pairs;
    Vec odd = splat(0);
    sum = hn::ReorderWidenMulAccumulate(kFloats, hn::BitCast(pairs, a), hn::BitCast(pairs, b), sum, odd);
    return hn::RearrangeToOddPlusEven(sum, odd);
  }
}

// Near 0, where the form with e^x would cancel, it is the Taylor series.
HWY_INLINE Vec tanh(Vec x) {
  const Vec square = hn::Mul(x, x);
  Vec series = hn::MulAdd(splat(62.0F / 2835), square, splat(-17.0F / 315));
  series = hn::MulAdd(series, square, splat(2.0F / 15));
  series = hn::MulAdd(series, square, splat(-1.0F / 3));
  const Vec small = hn::MulAdd(hn::Mul(series, square), x, x);
  const Vec decay = exp(hn::Mul(hn::Abs(x), splat(-2)));
  const Vec large = hn::CopySign(hn::Div(hn::Sub(splat(1), decay), hn::Add(splat(1), decay)), x);
  return hn::IfThenElse(hn::Lt(square, splat(0.09F)), small, large);
}

// Stores `values`, or adds them to what is there.
template <typename At, typename T>
HWY_INLINE void put(const At& at, Vec values, T* row, Write write) {
  at.store(write == Write::kAdd ? hn::Add(values, at.load(row)) : values, row);
}

}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
