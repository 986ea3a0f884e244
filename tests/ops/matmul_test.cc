// The tuned matmuls against the portable ones, and those in 8 bits against exact ones.
#include <limits>

#include "ops/int8.h"
#include "ops/kernel_comparison.h"

namespace shardtune::ops {
namespace {

// Rows, columns and depth: with every remainder, and with several blocks of columns and of depth.
constexpr std::array<std::array<int64_t, 3>, 7> kShapes = {
    {{33, 70, 19}, {1, 17, 64}, {9, 5, 1}, {7, 1, 65}, {50, 531, 130}, {101, 37, 1100}, {8, 290, 401}}};

double relative_error(const std::vector<float>& got, const std::vector<float>& want) {
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < want.size(); ++i) {
    error += std::pow(got[i] - want[i], 2);
    size += std::pow(want[i], 2);
  }
  return std::sqrt(error / size);
}

std::vector<float> product_of(Bench& b, const Matrix& in, const Operand& weight, bool int8) {
  const Matrix out = b.random(in.rows, weight.cols());
  b.kernels.multiply_by_weight({in, weight, out, Write::kOverwrite, int8});
  return b.read(out);
}

TEST(Matmuls, MultiplyInEveryOrientationAndType) {
  for (const DType type : kActivationTypes) {
    expect_same(type, [&](Bench& b) {
      for (const DType weight : kWeightTypes) {
        for (const auto [m, n, k] : kShapes) {
          const Matrix a = b.random(m, k, type);
          const Matrix w = b.random(k, n, weight);
          b.kernels.matmul(a, transposed(b.random(n, k, weight)), b.random(m, n, type));
          b.kernels.matmul(a, w, b.random(m, n, type), Write::kAdd, 0.5F);
          b.kernels.matmul(transposed(b.random(k, m, type)), w, b.random(m, n), Write::kAdd, 2);
        }
      }
    });
  }
}

TEST(Matmuls, AddThinMatmulsToSomeColumns) {
  for (const auto& [type, int8] : {std::pair{DType::kF32, false}, {DType::kF32, true}, {DType::kBF16, false}}) {
    for (const bool forward : {false, true}) {
      expect_same(type, [&](Bench& b) {
        for (const auto [m, n, k] : kShapes) {
          // The last rank is too deep to be fused.
          for (const int64_t rank : {3, 64, 65}) {
            const std::array additions = {
                ThinMatmul{b.random(m, rank, type), random_factor(b, rank, (n + 2) / 3, forward, type), 0, 2},
                ThinMatmul{b.random(m, rank, type), random_factor(b, rank, n - n / 2, forward, type), n / 2, 0.5F},
                ThinMatmul{b.random(m, 1, type), random_factor(b, 1, n, forward, type)}};
            const Matrix in = b.random(m, k, type);
            const Operand weight = random_factor(b, k, n, forward, kWeightTypes[rank % 3]);
            b.kernels.multiply_by_weight(
                {in, weight, b.random(m, n, type), forward ? Write::kOverwrite : Write::kAdd, int8, additions});
          }
        }
      });
    }
  }
}

TEST(Matmuls, InEightBitsARowDependsOnNeitherThreadsNorOtherRows) {
  for_each_target([](Kernels& kernels) {
    Bench b(kernels);
    const Matrix in = b.random(200, 1100);
    const Operand weight = transposed(b.random(70, 1100, DType::kBF16));
    set_threads(1);
    const std::vector<float> alone = product_of(b, in.row_range(199, 1), weight, /*int8=*/true);
    for (const int threads : {2, 3, 6}) {
      set_threads(threads);
      const std::vector<float> all = product_of(b, in, weight, /*int8=*/true);
      EXPECT_TRUE(std::equal(alone.rbegin(), alone.rend(), all.rbegin())) << threads << " threads";
    }
  });
  set_threads(2);
}

TEST(Matmuls, AnyNumberOfThreadsCoversTheResult) {
  for (const int threads : {1, 3, 4, 12}) {
    set_threads(threads);
    expect_same(DType::kF32, [](Bench& b) {
      for (const auto [m, n] : {std::array<int64_t, 2>{700, 16}, {16, 700}, {7, 7}}) {
        b.kernels.matmul(b.random(m, 20), b.random(20, n), b.random(m, n), Write::kAdd);
        b.kernels.multiply_by_weight({b.random(m, 20), b.random(20, n), b.random(m, n), Write::kAdd, /*int8=*/true});
      }
    });
  }
  set_threads(2);
}

TEST(Matmuls, InEightBitsTheLargestCodesDoNotSaturate) {
  for_each_target([](Kernels& kernels) {
    Bench b(kernels);
    constexpr int64_t kDepth = 2 * int8::kBlock;
    // Each column repeats one pattern of signs and zeros.
    constexpr int64_t kPatterns = 6561;
    std::vector<float> weights(kPatterns * kDepth);
    for (int64_t col = 0; col < kPatterns; ++col) {
      for (int64_t k = 0, digits = col; k < kDepth; ++k, digits = k % 8 == 0 ? col : digits / 3) {
        weights[col * kDepth + k] = static_cast<float>(digits % 3 - 1);
      }
    }
    const Operand weight = transposed(b.from(weights, kPatterns, DType::kF32));
    const Matrix in = b.from(std::vector<float>(kDepth, 1), 1, DType::kF32);
    const std::vector<float> got = product_of(b, in, weight, /*int8=*/true);
    const std::vector<float> want = product_of(b, in, weight, /*int8=*/false);
    for (int64_t col = 0; col < kPatterns; ++col)
      ASSERT_NEAR(got[col], want[col], std::abs(want[col]) / 62 + 1e-4) << col;
  });
}

// A row times itself is where the bound on the norms is tight. A sum that overflowed would change its sign.
TEST(Matmuls, InEightBitsRowsThatPointTheSameWayDoNotOverflow) {
  expect_same(DType::kF32, [](Bench& b) {
    std::vector<float> values;
    for (int64_t nonzero = 1; nonzero <= int8::kBlock; ++nonzero) {
      for (const float first : {1.0F, -1.0F, 1.7F, 4.0F}) {
        for (int64_t k = 0; k < int8::kBlock; ++k)
          values.push_back(k == 0 ? first : k < nonzero ? std::copysign(1.0F, first) : 0);
      }
    }
    const Matrix rows = b.from(values, 4 * int8::kBlock, DType::kF32);
    b.kernels.multiply_by_weight(
        {rows, transposed(rows), b.random(rows.rows, rows.rows), Write::kOverwrite, /*int8=*/true});
  });
}

TEST(Matmuls, InEightBitsAnOutlierChannelSpoilsOnlyItsBlock) {
  for_each_target([](Kernels& kernels) {
    Bench b(kernels);
    const Matrix in = b.random(20, 16 * int8::kBlock);
    const Matrix weight = b.random(in.cols, 40);
    const auto error = [&] {
      return relative_error(product_of(b, in, weight, true), product_of(b, in, weight, false));
    };
    EXPECT_LT(error(), 0.015);

    // With one scale for a row, every other activation would round to zero and the error would be 1.
    kernels.zero(weight.row_range(100, 1));
    for (int64_t row = 0; row < in.rows; ++row) b.set(in, row, 100, 3000);
    EXPECT_NEAR(error(), std::sqrt(1.0 / 16), 0.03);
  });
}

TEST(Matmuls, InEightBitsZerosStayZeroAndWhatIsNotFiniteShows) {
  for_each_target([](Kernels& kernels) {
    Bench b(kernels);
    for (const float bad : {std::nanf(""), -std::nanf(""), std::numeric_limits<float>::infinity()}) {
      const Matrix in = b.random(3, 100);
      const Matrix weight = b.random(100, 3);
      kernels.zero(in.top(1));
      b.set(in, 1, 70, bad);
      b.set(weight, 5, 2, bad);
      const std::vector<float> out = product_of(b, in, weight, /*int8=*/true);
      EXPECT_EQ(out[0], 0);
      for (size_t i = 0; i < out.size(); ++i) EXPECT_EQ(std::isfinite(out[i]), i / 3 != 1 && i % 3 != 2) << i;
    }
  });
}

}  // namespace
}  // namespace shardtune::ops
