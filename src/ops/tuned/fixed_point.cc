#include "ops/fixed_point.h"

#include <array>
#include <limits>

#include "base/profile.h"
#include "ops/tuned/parallel.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/tuned/fixed_point.cc"
#include <hwy/foreach_target.h>

#include "ops/tuned/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {
namespace {

using Doubles = hn::CappedTag<double, kFixedGroup>;
using Integers = hn::RebindToSigned<Doubles>;
constexpr Doubles kDoubles;
constexpr Integers kIntegers;
constexpr hn::Rebind<float, Doubles> kAsManyFloats;
constexpr int64_t kWideLanes = hn::MaxLanes(kDoubles);
constexpr int64_t kFixedNan = std::numeric_limits<int64_t>::min();

// The running sums of so many elements stay in the first-level cache.
constexpr int64_t kStretch = 1024;

HWY_INLINE hn::Vec<Integers> to_fixed(const float* values, double limit) {
  const auto wide = hn::PromoteTo(kDoubles, hn::LoadU(kAsManyFloats, values));
  const auto fits = hn::RebindMask(kIntegers, hn::Lt(hn::Abs(wide), hn::Set(kDoubles, limit)));
  const auto units = hn::ConvertInRangeTo(kIntegers, hn::Round(hn::Mul(wide, hn::Set(kDoubles, 1 / kFixedUnit))));
  return hn::IfThenElse(fits, units, hn::Set(kIntegers, kFixedNan));
}

// out = `before`, unless that is null, + the elements of `vector` from `first` on.
void add_stretch(const int64_t* before, const Matrix& vector, int64_t first, int64_t count, double limit,
                 int64_t* out) {
  const auto nan = hn::Set(kIntegers, kFixedNan);
  const auto add_each = [&](const auto& term_at) HWY_ATTR {
    for (int64_t i = 0; i < count; i += kWideLanes) {
      const auto term = term_at(i);
      const auto sum = before != nullptr ? hn::LoadU(kIntegers, before + i) : hn::Zero(kIntegers);
      const auto has_nan = hn::Or(hn::Eq(sum, nan), hn::Eq(term, nan));
      hn::StoreU(hn::IfThenElse(has_nan, nan, hn::Add(sum, term)), kIntegers, out + i);
    }
  };
  if (vector.type == DType::kF32) {
    add_each([values = vector.row<float>(0) + first, limit](int64_t i)
                 HWY_ATTR { return to_fixed(values + i, limit); });
  } else {
    add_each([sums = vector.row<int64_t>(0) + first](int64_t i) HWY_ATTR { return hn::LoadU(kIntegers, sums + i); });
  }
}

void sum_fixed_range(std::span<const Matrix> vectors, double limit, const Matrix& out, Write write, int64_t begin,
                     int64_t end) {
  std::array<int64_t, kStretch> running;
  for (int64_t first = begin; first < end; first += kStretch) {
    int64_t* const result = out.row<int64_t>(0) + first;
    const int64_t* before = write == Write::kAdd ? result : nullptr;
    for (const Matrix& vector : vectors) {
      int64_t* const sums = &vector == &vectors.back() ? result : running.data();
      add_stretch(std::exchange(before, sums), vector, first, std::min(kStretch, end - first), limit, sums);
    }
  }
}

void fixed_range_to_float(const int64_t* sums, int64_t count, float* out) {
  for (int64_t i = 0; i < count; i += kWideLanes) {
    const auto units = hn::LoadU(kIntegers, sums + i);
    const auto is_nan = hn::RebindMask(kDoubles, hn::Eq(units, hn::Set(kIntegers, kFixedNan)));
    const auto value = hn::Mul(hn::ConvertTo(kDoubles, units), hn::Set(kDoubles, kFixedUnit));
    hn::StoreU(hn::DemoteTo(kAsManyFloats, hn::IfThenElse(is_nan, hn::NaN(kDoubles), value)), kAsManyFloats, out + i);
  }
}

}  // namespace
}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtune::ops {
namespace tuned {

HWY_EXPORT(sum_fixed_range);
HWY_EXPORT(fixed_range_to_float);

}  // namespace tuned

using namespace tuned;

void sum_fixed(std::span<const Matrix> vectors, double limit, Matrix out, Write write) {
  const profile::Span span("sum_fixed", profile::Kind::kKernel);
  const int64_t elements = out.size() / kFixedWords;
  expect(out.type == DType::kI32 && elements % kFixedGroup == 0 && !vectors.empty(), "whole groups in fixed point");
  for (const Matrix& vector : vectors)
    expect(vector.size() == (vector.type == DType::kF32 ? elements : out.size()), "vectors of one length");
  parallel_ranges(elements, kElementsPerTask, [&](int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(sum_fixed_range)(vectors, limit, out, write, begin, end);
  });
}

void fixed_to_float(Matrix sums, Matrix out) {
  const profile::Span span("fixed_to_float", profile::Kind::kKernel);
  expect(sums.size() == kFixedWords * out.size() && out.size() % kFixedGroup == 0, "whole groups in fixed point");
  parallel_ranges(out.size(), kElementsPerTask, [&](int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(fixed_range_to_float)(sums.row<int64_t>(0) + begin, end - begin, out.row<float>(0) + begin);
  });
}

}  // namespace shardtune::ops
#endif
