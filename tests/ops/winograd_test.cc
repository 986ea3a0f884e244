// The matmul by Winograd's identity against exact sums. It is called directly, so any CPU with AVX2 tests it.
#include <limits>

#include "ops/kernel_comparison.h"
#include "ops/tuned/winograd_matmul.h"

namespace shardtune::ops {
namespace {

class Winograd : public ::testing::Test {
 protected:
  void SetUp() override {
    if ((hwy::SupportedTargets() & HWY_AVX2) == 0) GTEST_SKIP() << "needs AVX2";
    hwy::SetSupportedTargetsForTest(HWY_AVX2);
  }

  void TearDown() override {
    hwy::SetSupportedTargetsForTest(0);
    set_threads(2);
  }

  std::vector<float> product(const Matrix& in, const Operand& weight) {
    const Matrix out = b.random(in.rows, weight.cols());
    tuned::multiply_by_winograd({in, weight, out, Write::kOverwrite, 1}, scratch);
    return b.read(out);
  }

  // Normal values, each changed by change(value, row, column).
  Matrix changed(int64_t rows, int64_t cols, const std::function<float(float, int64_t, int64_t)>& change) {
    const Matrix matrix = b.random(rows, cols);
    for (int64_t row = 0; row < rows; ++row) {
      float* const values = matrix.row<float>(row);
      for (int64_t col = 0; col < cols; ++col) values[col] = change(values[col], row, col);
    }
    return matrix;
  }

  // Each element's error, relative to the sum of its own terms' sizes, is within the tolerance of fp32.
  void expect_accurate(const Matrix& in, const Matrix& weight) {
    const std::vector<float> got = product(in, transposed(weight));
    for (int64_t i = 0; i < std::ssize(got); ++i) {
      double sum = 0;
      double size = 0;
      for (int64_t k = 0; k < in.cols; ++k) {
        const double term = double{in.row<float>(i / weight.rows)[k]} * weight.row<float>(i % weight.rows)[k];
        sum += term;
        size += std::abs(term);
      }
      ASSERT_NEAR(got[i], sum, tolerance_of(DType::kF32) * size) << "element " << i;
    }
  }

  std::unique_ptr<Kernels> portable = make_portable_kernels();
  Bench b{*portable};
  tuned::Scratch scratch;
};

TEST_F(Winograd, MultipliesWeightsOfEveryTypeAndAddsThinMatmuls) {
  // With every remainder, and with several tasks, blocks, bands and parts of the depth.
  constexpr std::array<std::array<int64_t, 3>, 5> kSizes = {
      {{1, 5, 1}, {7, 2100, 19}, {1290, 33, 70}, {101, 277, 601}, {8, 16, 288}}};
  for (const DType stored : kWeightTypes) {
    for (const bool forward : {false, true}) {
      for (const auto [m, n, k] : kSizes) {
        const Matrix in = b.random(m, k);
        const Operand weight = random_factor(b, k, n, forward, stored);
        const std::array additions = {ThinMatmul{b.random(m, 3), random_factor(b, 3, n - n / 2, forward), n / 2, 0.5F},
                                      ThinMatmul{b.random(m, 64), random_factor(b, 64, n, forward)}};
        const Write write = forward ? Write::kOverwrite : Write::kAdd;
        const Matrix got = b.random(m, n + 2);
        const Matrix want = b.from(b.read(got), m, DType::kF32);
        tuned::multiply_by_winograd({in, weight, got.col_range(1, n), write, 1, additions}, scratch);
        portable->multiply_by_weight({in, weight, want.col_range(1, n), write, /*int8=*/false, additions});
        EXPECT_TRUE(is_near(b.read(got), b.read(want), tolerance_of(DType::kF32))) << m << " x " << n << " x " << k;
      }
    }
  }
}

TEST_F(Winograd, IsAsAccurateForRowsAndColumnsOfAnySize) {
  expect_accurate(changed(40, 600, [](float x, int64_t row, int64_t) { return x * std::pow(10.0F, row - 25.0F); }),
                  changed(20, 600, [](float x, int64_t row, int64_t) { return x * std::pow(10.0F, row - 8.0F); }));
}

TEST_F(Winograd, IsAccurateWithOutliersAndWithValuesOfOneSign) {
  // Each row's outliers are at other places of a group of terms. The weights are all near 1 or -1.
  const auto outliers = [](float x, int64_t row, int64_t col) { return col == row || col == 25 ? 1e4F * x : x; };
  const auto peaked = [](float x, int64_t, int64_t) { return std::exp(6 * x); };
  const auto positive = [](float x, int64_t, int64_t) { return 1 + x / 8; };
  const auto signs = [](float x, int64_t, int64_t) { return std::copysign(1.0F, x) + x / 8; };
  for (const Matrix& weight : {changed(32, 576, positive), changed(32, 576, signs)}) {
    for (const Matrix& in : {changed(16, 576, outliers), changed(16, 576, peaked), changed(16, 576, positive)}) {
      expect_accurate(in, weight);
    }
  }
}

// The worst case: their product is large, and the terms that they belong to are nothing.
TEST_F(Winograd, APairOfOutliersThatMeetsZerosCostsAFewRoundingsOfTheNorms) {
  const Matrix in = changed(1, 288, [](float x, int64_t, int64_t col) { return col >= 284 && col < 286 ? 1e4F : x; });
  const Matrix weight = changed(64, 288, [](float x, int64_t, int64_t col) { return col >= 284 ? 0 : x; });
  const Matrix want = b.random(1, weight.rows);
  portable->matmul(in, transposed(weight), want);
  const std::vector<float> got = product(in, transposed(weight));
  const double norms = std::hypot(1e4, 1e4) * std::sqrt(284);
  for (int64_t i = 0; i < weight.rows; ++i) EXPECT_NEAR(got[i], want.row<float>(0)[i], 0x1p-20 * norms) << i;
}

TEST_F(Winograd, ZerosStayZeroAndWhatIsNotFiniteStaysInItsRowOrColumn) {
  for (const float bad : {std::nanf(""), -std::nanf(""), std::numeric_limits<float>::infinity()}) {
    for (int64_t place = 0; place < 8; ++place) {
      const Matrix in = b.random(3, 100);
      const Matrix weight = b.random(100, 3);
      portable->zero(in.top(1));
      portable->zero(weight.col_range(0, 1));
      b.set(in, 1, 64 + place, bad);
      b.set(weight, place, 2, bad);
      const std::vector<float> out = product(in, weight);
      for (const size_t i : {0, 1, 6}) EXPECT_EQ(out[i], 0) << i;
      for (size_t i = 0; i < out.size(); ++i) EXPECT_EQ(std::isfinite(out[i]), i / 3 != 1 && i % 3 != 2) << i;
    }
  }
}

TEST_F(Winograd, ARowDependsOnNeitherThreadsNorOtherRows) {
  const Matrix in = b.random(700, 600);
  const Operand weight = transposed(b.random(150, 600, DType::kBF16));
  set_threads(1);
  const std::vector<float> all = product(in, weight);
  const std::vector<float> last = product(in.row_range(699, 1), weight);
  EXPECT_TRUE(std::equal(last.rbegin(), last.rend(), all.rbegin()));
  for (const int threads : {2, 3, 12}) {
    set_threads(threads);
    EXPECT_TRUE(product(in, weight) == all) << threads << " threads";
  }
}

TEST_F(Winograd, MultipliesByAWeightWhereItGains) {
  const Matrix in = b.random(200, 140);
  const Operand weight = transposed(b.random(130, 140));
  const Matrix out = b.random(200, 130);
  make_tuned_kernels()->multiply_by_weight({in, weight, out});
  EXPECT_EQ(b.read(out) == product(in, weight), tuned::gains_by_winograd({in, weight, out}));
}

TEST_F(Winograd, TheSizeOfTheBatchDoesNotChooseIt) {
  const Matrix in = b.random(300, 200);
  const Operand weight = transposed(b.random(130, 200));
  const auto kernels = make_tuned_kernels();
  for (const bool is_decoding : {false, true}) {
    const auto first_row_among = [&](int64_t rows) {
      const Matrix out = b.random(rows, 130);
      kernels->multiply_by_weight({.in = in.top(rows), .weight = weight, .out = out, .is_decoding = is_decoding});
      return b.read(out.top(1));
    };
    if (!tuned::gains_by_winograd({in, weight, b.random(300, 130)})) GTEST_SKIP() << "not used on this CPU";
    for (const int64_t rows : {1, 20, 150}) EXPECT_EQ(first_row_among(rows), first_row_among(300)) << rows;
  }
}

}  // namespace
}  // namespace shardtune::ops
