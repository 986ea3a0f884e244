#include "ops/tuned/parallel.h"
#include "ops/tuned/tuned_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/tuned/rope.cc"
#include <hwy/foreach_target.h>

#include "ops/tuned/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {
namespace {

void rope_rows(const Matrix& heads, const Matrix& angles, bool inverse, int64_t head_dim) {
  const int64_t half = angles.cols / 2;
  const Vec direction = splat(inverse ? -1 : 1);
  with_activation_type(heads.type, [&]<typename T>(T) HWY_ATTR {
    for (int64_t row = 0; row < heads.rows; ++row) {
      const float* cosines = angles.row<float>(row);
      T* const first = heads.row<T>(row);
      each_vector(half, [&](auto at) HWY_ATTR {
        const Vec cos = at.load(cosines);
        const Vec sin = hn::Mul(at.load(cosines + half), direction);
        for (T* head = first; head < first + heads.cols; head += head_dim) {
          const Vec x = at.load(head);
          const Vec y = at.load(head + half);
          at.store(hn::NegMulAdd(y, sin, hn::Mul(x, cos)), head);
          at.store(hn::MulAdd(x, sin, hn::Mul(y, cos)), head + half);
        }
      });
    }
  });
}

}  // namespace
}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtune::ops::tuned {

HWY_EXPORT(rope_rows);

void TunedKernels::rope(Matrix heads, Matrix angles, bool inverse, int64_t head_dim) {
  parallel_rows(heads.rows, heads.cols, [&](int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(rope_rows)(heads.row_range(begin, end - begin), angles.row_range(begin, end - begin), inverse,
                                    head_dim > 0 ? head_dim : angles.cols);
  });
}

}  // namespace shardtune::ops::tuned
#endif
