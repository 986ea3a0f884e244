#include <algorithm>

#include "ops/tuned/parallel.h"
#include "ops/tuned/tuned_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/tuned/fp8.cc"
#include <hwy/foreach_target.h>

#include "ops/tuned/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {
namespace {

using Words = hn::RebindToUnsigned<Floats>;
constexpr Words kWords;

// The largest power of two by which the block can be multiplied and stay under 256, which E4M3 holds after rounding.
HWY_INLINE float block_gain(Vec largest) {
  const uint32_t exponent = hwy::BitCastScalar<uint32_t>(hn::ReduceMax(kFloats, largest)) >> 23;
  return hwy::BitCastScalar<float>((261 - std::clamp<uint32_t>(exponent, 16, 254)) << 23);
}

HWY_INLINE auto to_e4m3(Vec values) {
  const auto bits = hn::BitCast(kWords, hn::Abs(values));
  // Move the exponent's bias from 127 to 7, and round 23 bits of mantissa to 3, ties to even.
  const auto tie = hn::And(hn::ShiftRight<20>(bits), hn::Set(kWords, 1));
  const auto normal = hn::ShiftRight<20>(hn::Add(hn::Add(bits, hn::Set(kWords, 0x7ffffU - (120U << 23))), tie));
  // Under 2^-6 the steps are 2^-9, which is the last place of 2^14.
  const auto small = hn::And(hn::BitCast(kWords, hn::Add(hn::Abs(values), splat(0x1p14F))), hn::Set(kWords, 0xf));
  auto code = hn::IfThenElse(hn::RebindMask(kWords, hn::Lt(hn::Abs(values), splat(0x1p-6F))), small, normal);
  code = hn::IfThenElse(hn::RebindMask(kWords, hn::IsFinite(values)), code, hn::Set(kWords, 0x7f));
  return hn::OrAnd(code, hn::ShiftRight<24>(hn::BitCast(kWords, values)), hn::Set(kWords, 0x80));
}

HWY_INLINE Vec from_e4m3(hn::Vec<Words> code) {
  const auto size = hn::And(code, hn::Set(kWords, 0x7f));
  const Vec normal = hn::BitCast(kFloats, hn::Add(hn::ShiftLeft<20>(size), hn::Set(kWords, 120U << 23)));
  const Vec small = hn::Mul(hn::ConvertTo(kFloats, hn::BitCast(hn::RebindToSigned<Floats>(), size)), splat(0x1p-9F));
  Vec value = hn::IfThenElse(hn::RebindMask(kFloats, hn::Lt(size, hn::Set(kWords, 8))), small, normal);
  value = hn::IfThenElse(hn::RebindMask(kFloats, hn::Eq(size, hn::Set(kWords, 0x7f))), hn::NaN(kFloats), value);
  return hn::CopySignToAbs(value, hn::BitCast(kFloats, hn::ShiftLeft<24>(code)));
}

constexpr hn::Rebind<uint8_t, Floats> kCodes;

void encode_blocks(const Matrix& blocks, const Matrix& packed) {
  for (int64_t block = 0; block < blocks.rows; ++block) {
    const auto* values = blocks.row<hwy::bfloat16_t>(block);
    auto* codes = reinterpret_cast<uint8_t*>(packed.row<float>(block));
    Vec largest = splat(0);
    for (int64_t i = 0; i < kBlockElements; i += kLanes)
      largest = hn::Max(largest, hn::Abs(WholeVector{i}.load(values)));
    const float gain = block_gain(largest);
    for (int64_t i = 0; i < kBlockElements; i += kLanes) {
      hn::StoreU(hn::TruncateTo(kCodes, to_e4m3(hn::Mul(WholeVector{i}.load(values), splat(gain)))), kCodes, codes + i);
    }
    packed.row<float>(block)[kFp8BlockWords - 1] = 1 / gain;
  }
}

void decode_blocks(const Matrix& packed, const Matrix& blocks) {
  for (int64_t block = 0; block < blocks.rows; ++block) {
    const auto* codes = reinterpret_cast<const uint8_t*>(packed.row<float>(block));
    const Vec scale = splat(packed.row<float>(block)[kFp8BlockWords - 1]);
    for (int64_t i = 0; i < kBlockElements; i += kLanes) {
      const Vec values = from_e4m3(hn::PromoteTo(kWords, hn::LoadU(kCodes, codes + i)));
      WholeVector{i}.store(hn::Mul(values, scale), blocks.row<hwy::bfloat16_t>(block));
    }
  }
}

}  // namespace
}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtune::ops::tuned {

HWY_EXPORT(encode_blocks);
HWY_EXPORT(decode_blocks);

void TunedKernels::encode_fp8(Matrix blocks, Matrix packed) {
  parallel_rows(blocks.rows, blocks.cols, [&](int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(encode_blocks)(blocks.row_range(begin, end - begin), packed.row_range(begin, end - begin));
  });
}

void TunedKernels::decode_fp8(Matrix packed, Matrix blocks) {
  parallel_rows(blocks.rows, blocks.cols, [&](int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(decode_blocks)(packed.row_range(begin, end - begin), blocks.row_range(begin, end - begin));
  });
}

}  // namespace shardtune::ops::tuned
#endif
