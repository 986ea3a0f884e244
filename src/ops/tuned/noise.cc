#include "ops/noise.h"

#include "ops/tuned/parallel.h"
#include "ops/tuned/tuned_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/tuned/noise.cc"
#include <hwy/foreach_target.h>

#include "ops/tuned/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {
namespace {

using Words = hn::RebindToUnsigned<Floats>;

// noise::uniform for a vector of columns.
HWY_INLINE Vec uniform(uint32_t row, int64_t first_column) {
  const Words words;
  const auto columns = hn::Iota(words, static_cast<uint32_t>(first_column));
  auto x = hn::Xor(hn::Set(words, row), hn::Mul(columns, hn::Set(words, noise::kColumnStride)));
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<16>(x)), hn::Set(words, noise::kFirstFactor));
  x = hn::Mul(hn::Xor(x, hn::ShiftRight<15>(x)), hn::Set(words, noise::kSecondFactor));
  x = hn::ShiftRight<32 - noise::kBits>(hn::Xor(x, hn::ShiftRight<15>(x)));
  return hn::Mul(hn::ConvertTo(kFloats, hn::BitCast(hn::RebindToSigned<Floats>(), x)), splat(0x1p-24F));
}

void drop_rows(const Matrix& in, const Draw& draw, float rate, const Matrix& out, Write write) {
  with_activation_type(in.type, [&]<typename In>(In) HWY_ATTR {
    with_activation_type(out.type, [&]<typename Out>(Out) HWY_ATTR {
      for (int64_t row = 0; row < out.rows; ++row) {
        const uint32_t key = noise::row_key(*draw.keys.row<uint32_t>(row), draw.site);
        each_vector(out.cols, [&](auto at) HWY_ATTR {
          const Vec scale = hn::IfThenElseZero(hn::Ge(uniform(key, at.offset), splat(rate)), splat(1 / (1 - rate)));
          put(at, hn::Mul(at.load(in.row<In>(row)), scale), out.row<Out>(row), write);
        });
      }
    });
  });
}

void add_noise_to_rows(const Draw& draw, const Matrix& scales, const Matrix& out) {
  for (int64_t row = 0; row < out.rows; ++row) {
    const uint32_t key = noise::row_key(*draw.keys.row<uint32_t>(row), draw.site);
    const Vec scale = splat(*scales.row<float>(row));
    each_vector(out.cols, [&](auto at) HWY_ATTR {
      put(at, hn::Mul(hn::MulSub(uniform(key, at.offset), splat(2), splat(1)), scale), out.row<float>(row),
          Write::kAdd);
    });
  }
}

}  // namespace
}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtune::ops::tuned {

HWY_EXPORT(drop_rows);
HWY_EXPORT(add_noise_to_rows);

void TunedKernels::dropout(Matrix in, const Draw& draw, float rate, Matrix out, Write write) {
  parallel_rows(out.rows, out.cols, [&](int64_t begin, int64_t end) {
    const auto part = [&](const Matrix& matrix) { return matrix.row_range(begin, end - begin); };
    HWY_DYNAMIC_DISPATCH(drop_rows)(part(in), {part(draw.keys), draw.site}, rate, part(out), write);
  });
}

void TunedKernels::add_noise(const Draw& draw, Matrix scales, Matrix out) {
  parallel_rows(out.rows, out.cols, [&](int64_t begin, int64_t end) {
    const auto part = [&](const Matrix& matrix) { return matrix.row_range(begin, end - begin); };
    HWY_DYNAMIC_DISPATCH(add_noise_to_rows)({part(draw.keys), draw.site}, part(scales), part(out));
  });
}

}  // namespace shardtune::ops::tuned
#endif
