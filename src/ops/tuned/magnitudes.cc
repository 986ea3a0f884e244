// What DoRA needs to keep the lengths of a weight's rows apart from their directions.
#include <cmath>

#include "ops/tuned/parallel.h"
#include "ops/tuned/tuned_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/tuned/magnitudes.cc"
#include <hwy/foreach_target.h>

#include "ops/tuned/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {
namespace {

// Calls body(A(), B()) with the C++ types of two matrices.
template <typename Body>
HWY_INLINE void with_types_of(const Matrix& a, const Matrix& b, const Body& body) {
  with_activation_type(a.type, [&](auto first) HWY_ATTR {
    with_activation_type(b.type, [&](auto second) HWY_ATTR { body(first, second); });
  });
}

void scale_columns_of(const Matrix& in, const float* scales, const Matrix& out, Write write) {
  with_types_of(in, out, [&]<typename In, typename Out>(In, Out) HWY_ATTR {
    for (int64_t row = 0; row < out.rows; ++row) {
      each_vector(out.cols, [&](auto at) HWY_ATTR {
        put(at, hn::Mul(at.load(in.row<In>(row)), at.load(scales)), out.row<Out>(row), write);
      });
    }
  });
}

void dot_rows(const Matrix& a, const Matrix& b, const Matrix& out) {
  with_types_of(a, b, [&]<typename A, typename B>(A, B) HWY_ATTR {
    for (int64_t row = 0; row < a.rows; ++row) {
      Vec sum = splat(0);
      each_vector(a.cols,
                  [&](auto at) HWY_ATTR { sum = hn::MulAdd(at.load(a.row<A>(row)), at.load(b.row<B>(row)), sum); });
      *out.row<float>(row) = hn::ReduceSum(kFloats, sum);
    }
  });
}

void measure_rows(const Matrix& in, const Matrix& out) {
  for (int64_t row = 0; row < in.rows; ++row) {
    const float* x = in.row<float>(row);
    Vec squares = splat(0);
    each_vector(in.cols, [&](auto at) HWY_ATTR { squares = hn::MulAdd(at.load(x), at.load(x), squares); });
    *out.row<float>(row) = std::sqrt(hn::ReduceSum(kFloats, squares));
  }
}

void add_column_dots(const Matrix& a, const Matrix& b, float* sums) {
  with_types_of(a, b, [&]<typename A, typename B>(A, B) HWY_ATTR {
    for (int64_t row = 0; row < a.rows; ++row) {
      each_vector(a.cols, [&](auto at) HWY_ATTR {
        at.store(hn::MulAdd(at.load(a.row<A>(row)), at.load(b.row<B>(row)), at.load(sums)), sums);
      });
    }
  });
}

void divide_vectors(const Matrix& a, const Matrix& b, const Matrix& out, Write write) {
  with_types_of(a, b, [&]<typename A, typename B>(A, B) HWY_ATTR {
    each_vector(out.cols, [&](auto at) HWY_ATTR {
      put(at, hn::Div(at.load(a.row<A>(0)), at.load(b.row<B>(0))), out.row<float>(0), write);
    });
  });
}

}  // namespace
}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtune::ops::tuned {

HWY_EXPORT(scale_columns_of);
HWY_EXPORT(measure_rows);
HWY_EXPORT(dot_rows);
HWY_EXPORT(add_column_dots);
HWY_EXPORT(divide_vectors);

void TunedKernels::scale_columns(Matrix in, Matrix scales, Matrix out, Write write) {
  parallel_rows(out.rows, out.cols, [&](int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(scale_columns_of)(in.row_range(begin, end - begin), scales.row<float>(0),
                                           out.row_range(begin, end - begin), write);
  });
}

void TunedKernels::row_norms(Matrix in, Matrix out) {
  parallel_rows(in.rows, in.cols, [&](int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(measure_rows)(in.row_range(begin, end - begin), out.row_range(begin, end - begin));
  });
}

void TunedKernels::row_dots(Matrix a, Matrix b, Matrix out) {
  parallel_rows(a.rows, a.cols, [&](int64_t begin, int64_t end) {
    const int64_t rows = end - begin;
    HWY_DYNAMIC_DISPATCH(dot_rows)(a.row_range(begin, rows), b.row_range(begin, rows), out.row_range(begin, rows));
  });
}

void TunedKernels::column_dots(Matrix a, Matrix b, Matrix out, Write write) {
  if (write == Write::kOverwrite) zero(out);
  // Threads share out the columns, so each is summed in order.
  constexpr int64_t kColumnsPerTask = 256;
  parallel_ranges(out.cols, kColumnsPerTask, [&](int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(add_column_dots)(a.col_range(begin, end - begin), b.col_range(begin, end - begin),
                                          out.row<float>(0) + begin);
  });
}

void TunedKernels::divide(Matrix a, Matrix b, Matrix out, Write write) {
  HWY_DYNAMIC_DISPATCH(divide_vectors)(a.flat(), b.flat(), out.flat(), write);
}

}  // namespace shardtune::ops::tuned
#endif
