#pragma once

#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <vector>

#include "base/environment.h"
#include "base/random.h"
#include "ops/kernels.h"

namespace shardtune::ops {

inline constexpr std::array kActivationTypes = {DType::kF32, DType::kBF16};
inline constexpr std::array kWeightTypes = {DType::kF32, DType::kBF16, DType::kF16};

// Makes the same inputs for whichever kernels it is given.
class Bench {
 public:
  explicit Bench(Kernels& under_test) : kernels(under_test), arena_(under_test) {}

  // A window on a wider matrix, so that strides are tested and a stray write shows.
  Matrix random(int64_t rows, int64_t cols, DType type = DType::kF32, float deviation = 1) {
    const RandomStream stream = RandomStream(7).at(made_.size());
    std::vector<float> values(rows * (cols + 6));
    for (size_t i = 0; i < values.size(); ++i) values[i] = deviation * stream.normal(i);
    return from(values, rows, type).col_range(2, cols);
  }

  template <typename T>
  Matrix from(const std::vector<T>& values, int64_t rows, DType type) {
    const Matrix source = host_matrix(std::span(values), rows);
    made_.push_back(arena_.matrix(rows, source.cols, type));
    reference_->copy(source, made_.back());
    return made_.back();
  }

  void set(const Matrix& matrix, int64_t row, int64_t col, float value) {
    reference_->copy(host_matrix(std::span(&value, 1)), matrix.row_range(row, 1).col_range(col, 1));
  }

  std::vector<float> read(const Matrix& matrix) {
    std::vector<float> values(matrix.size());
    reference_->copy(matrix, host_matrix(std::span(values), matrix.rows));
    return values;
  }

  const std::vector<Matrix>& made() const { return made_; }

  Kernels& kernels;

 private:
  std::unique_ptr<Kernels> reference_ = make_portable_kernels();
  Arena arena_;
  std::vector<Matrix> made_;
};

// Each instruction set of this CPU. Under an emulator that takes long, so SHARDTUNE_TEST_VECTORS may name one.
inline void for_each_target(const std::function<void(Kernels&)>& body) {
  const int64_t supported = hwy::SupportedTargets();
  const std::optional<std::string> only = environment_variable("SHARDTUNE_TEST_VECTORS");
  int tested = 0;
  for (const int64_t target : {HWY_AVX3_SPR, HWY_AVX3_ZEN4, HWY_AVX3, HWY_AVX2, HWY_SSE2}) {
    if ((supported & target) == 0 || (only && *only != hwy::TargetName(target))) continue;
    ++tested;
    SCOPED_TRACE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    body(*make_tuned_kernels());
  }
  hwy::SetSupportedTargetsForTest(0);
  EXPECT_GT(tested, 0) << "SHARDTUNE_TEST_VECTORS names no instruction set of this CPU";
}

// The portable kernels, and then the tuned ones on each target.
inline void for_each_form(const std::function<void(Kernels&)>& body) {
  body(*make_portable_kernels());
  for_each_target(body);
}

inline Operand random_factor(Bench& b, int64_t rows, int64_t cols, bool transposed, DType type = DType::kF32,
                             int64_t stacked = 1) {
  return {transposed ? b.random(stacked * cols, rows, type) : b.random(stacked * rows, cols, type), transposed};
}

// A few roundings of `type`: 2^-24 each in fp32, where sums have many, and 2^-8 in bf16.
constexpr float tolerance_of(DType type) { return type == DType::kF32 ? 0x1p-19F : 0x1p-6F; }

// Relative to the largest value that is wanted.
inline ::testing::AssertionResult is_near(std::span<const float> got, std::span<const float> want, float tolerance) {
  if (got.size() != want.size()) return ::testing::AssertionFailure() << "the sizes differ";
  float largest = 0;
  for (const float value : want) largest = std::max(largest, std::isfinite(value) ? std::abs(value) : 0);
  size_t worst = 0;
  float worst_error = 0;
  for (size_t i = 0; i < want.size() && !std::isnan(worst_error); ++i) {
    const float error = got[i] == want[i] ? 0 : std::abs(got[i] - want[i]);
    if (error <= worst_error) continue;
    worst = i;
    worst_error = error;
  }
  if (worst_error <= tolerance * largest) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "element " << worst << " is " << got[worst] << " instead of " << want[worst]
                                       << ", which is " << worst_error / (tolerance * largest)
                                       << " times the tolerance";
}

// Runs `scenario` on both kinds of kernels, and compares every matrix that it made.
inline void expect_same_within(float tolerance, const std::function<void(Bench&)>& scenario) {
  const std::unique_ptr<Kernels> portable = make_portable_kernels();
  Bench expected(*portable);
  scenario(expected);
  for_each_target([&](Kernels& tuned) {
    Bench actual(tuned);
    scenario(actual);
    for (size_t m = 0; m < actual.made().size(); ++m) {
      const Matrix& made = actual.made()[m];
      EXPECT_TRUE(is_near(actual.read(made), expected.read(expected.made()[m]), tolerance))
          << "matrix " << m << ": " << made.rows << " x " << made.cols << " in " << name_of(made.type);
    }
  });
}

inline void expect_same(DType type, const std::function<void(Bench&)>& scenario) {
  expect_same_within(tolerance_of(type), scenario);
}

}  // namespace shardtune::ops
