#include <cmath>

#include "ops/tuned/parallel.h"
#include "ops/tuned/tuned_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/tuned/rms_norm.cc"
#include <hwy/foreach_target.h>

#include "ops/tuned/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {
namespace {

HWY_INLINE float inverse_rms(const float* x, int64_t width, float eps) {
  Vec squares = splat(0);
  each_vector(width, [&](auto at) HWY_ATTR { squares = hn::MulAdd(at.load(x), at.load(x), squares); });
  return 1 / std::sqrt(hn::ReduceSum(kFloats, squares) / static_cast<float>(width) + eps);
}

void rms_norm_rows(const Matrix& in, const float* weight, float eps, const Matrix& out) {
  with_activation_type(out.type, [&]<typename T>(T) HWY_ATTR {
    for (int64_t row = 0; row < in.rows; ++row) {
      const float* x = in.row<float>(row);
      T* y = out.row<T>(row);
      const Vec scale = splat(inverse_rms(x, in.cols, eps));
      each_vector(in.cols,
                  [&](auto at) HWY_ATTR { at.store(hn::Mul(hn::Mul(at.load(x), scale), at.load(weight)), y); });
    }
  });
}

// With r = 1 / rms(x), n = r x and g = dy * weight:  dx = r (g - n mean(g n))  and  dweight = sum over rows of dy n.
void rms_norm_backward_rows(const Matrix& in, const float* weight, float eps, const Matrix& grad_out,
                            const Matrix& grad_in, float* grad_weight) {
  for (int64_t row = 0; row < in.rows; ++row) {
    const float* x = in.row<float>(row);
    const float* dy = grad_out.row<float>(row);
    float* dx = grad_in.row<float>(row);
    const Vec r = splat(inverse_rms(x, in.cols, eps));
    Vec products = splat(0);
    each_vector(in.cols, [&](auto at) HWY_ATTR {
      const Vec dy_n = hn::Mul(at.load(dy), hn::Mul(at.load(x), r));
      products = hn::MulAdd(dy_n, at.load(weight), products);
      if (grad_weight != nullptr) at.store(hn::Add(at.load(grad_weight), dy_n), grad_weight);
    });
    const Vec mean = splat(hn::ReduceSum(kFloats, products) / static_cast<float>(in.cols));
    each_vector(in.cols, [&](auto at) HWY_ATTR {
      const Vec across = hn::NegMulAdd(hn::Mul(at.load(x), r), mean, hn::Mul(at.load(dy), at.load(weight)));
      at.store(hn::MulAdd(across, r, at.load(dx)), dx);
    });
  }
}

}  // namespace
}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtune::ops::tuned {

HWY_EXPORT(rms_norm_rows);
HWY_EXPORT(rms_norm_backward_rows);

void TunedKernels::rms_norm(Matrix in, Matrix weight, float eps, Matrix out) {
  const float* gains = converted(weight, DType::kF32).row<float>(0);
  parallel_rows(in.rows, in.cols, [&](int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(rms_norm_rows)(in.row_range(begin, end - begin), gains, eps,
                                        out.row_range(begin, end - begin));
  });
}

void TunedKernels::rms_norm_backward(Matrix in, Matrix weight, float eps, Matrix grad_out, Matrix grad_in,
                                     Matrix grad_weight) {
  // The weight's gradient is summed by fixed groups of rows, so the thread count does not change it.
  constexpr int64_t kGroupRows = 32;
  const int64_t groups = grad_weight ? ceil_div(in.rows, kGroupRows) : 0;
  const Matrix sums = host_matrix(std::span(partial_sums_.get<float>(groups * in.cols), groups * in.cols), groups);
  const float* gains = converted(weight, DType::kF32).row<float>(0);
  zero(sums);
  parallel_ranges(in.rows, kGroupRows, [&](int64_t begin, int64_t end) {
    const int64_t rows = end - begin;
    HWY_DYNAMIC_DISPATCH(rms_norm_backward_rows)(in.row_range(begin, rows), gains, eps, grad_out.row_range(begin, rows),
                                                 grad_in.row_range(begin, rows),
                                                 grad_weight ? sums.row<float>(begin / kGroupRows) : nullptr);
  });
  for (int64_t group = 0; group < groups; ++group) copy(sums.row_range(group, 1), grad_weight, Write::kAdd);
}

}  // namespace shardtune::ops::tuned
#endif
