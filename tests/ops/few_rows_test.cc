// The kernels of decoding against the portable ones, and against what the same rows get in a large batch.
#include "ops/kernel_comparison.h"

namespace shardtune::ops {
namespace {

// Rows, outputs and inputs: with every remainder, and with several parts of the depth and passes over it.
constexpr std::array<std::array<int64_t, 3>, 14> kFewRowShapes = {{{1, 531, 784},
                                                                   {1, 9, 16},
                                                                   {1, 3, 4096},
                                                                   {2, 33, 1018},
                                                                   {2, 100, 32},
                                                                   {3, 47, 400},
                                                                   {4, 1100, 48},
                                                                   {5, 97, 16},
                                                                   {8, 49, 800},
                                                                   {9, 211, 96},
                                                                   {23, 103, 1168},
                                                                   {41, 301, 64},
                                                                   {100, 16, 592},
                                                                   {128, 270, 1616}}};

TEST(FewRows, MultiplyWeightsOfEveryType) {
  for (const DType type : kActivationTypes) {
    for (const DType stored : kWeightTypes) {
      expect_same(type, [&](Bench& b) {
        for (const auto [rows, outputs, inputs] : kFewRowShapes) {
          const Matrix in = b.random(rows, inputs, type);
          const Operand weight = transposed(b.random(outputs, inputs, stored));
          b.kernels.matmul(in, weight, b.random(rows, outputs, type));
          b.kernels.matmul(in, weight, b.random(rows, outputs), Write::kAdd, 0.5F);
          if (rows < 8) b.kernels.matmul(in, b.random(inputs, outputs, stored), b.random(rows, outputs), Write::kAdd);
        }
      });
    }
  }
}

TEST(FewRows, MultiplyAWeightWhoseRowsAreWholePages) {
  expect_same(DType::kF32, [](Bench& b) {
    for (const DType stored : kWeightTypes) {
      const Matrix weight = b.from(b.read(b.random(70, 2048)), 70, stored);
      for (const int64_t inputs : {16, 2048}) {
        b.kernels.matmul(b.random(3, inputs), transposed(weight.col_range(0, inputs)), b.random(3, 70), Write::kAdd);
      }
    }
  });
}

TEST(FewRows, ARowDependsOnNeitherThreadsNorOtherRows) {
  for_each_target([](Kernels& kernels) {
    Bench b(kernels);
    // Only with AVX2 are larger batches ours too, and not oneDNN's.
    const bool has_panels = hwy::SupportedTargets() == HWY_AVX2;
    const Matrix in = b.random(has_panels ? 150 : 128, 1168);
    const Matrix low_rank = b.random(in.rows, 8);
    const Operand second_factor = transposed(b.random(600, 8));
    const Matrix before = b.random(in.rows, 650);
    for (const DType stored : kWeightTypes) {
      const Operand weight = transposed(b.random(before.cols, in.cols, stored));
      const auto first_rows = [&](int64_t rows) {
        const Matrix out = b.from(b.read(before.top(rows)), rows, DType::kF32);
        const std::array additions = {ThinMatmul{low_rank.top(rows), second_factor, 37, 2}};
        kernels.multiply_by_weight({in.top(rows), weight, out, Write::kAdd, /*int8=*/false, additions});
        return b.read(out);
      };
      const std::vector<float> all = first_rows(in.rows);
      for (const int64_t rows : {1, 2, 4, 5, 16, 21, 128}) {
        set_threads(1 + static_cast<int>(rows % 5));
        const std::vector<float> some = first_rows(rows);
        EXPECT_TRUE(std::equal(some.begin(), some.end(), all.begin())) << rows << " rows by " << name_of(stored);
      }
      set_threads(2);
    }
  });
}

TEST(FewRows, MultiplyByExperts) {
  const std::array<int64_t, 7> starts = {0, 1, 1, 4, 11, 12, 40};
  for (const DType type : kActivationTypes) {
    for (const bool forward : {false, true}) {
      expect_same(type, [&](Bench& b) {
        b.kernels.grouped_matmul({.groups = {starts},
                                  .in = b.random(40, 400, type),
                                  .weights = random_factor(b, 400, 75, forward, DType::kBF16, 6),
                                  .out = b.random(40, 75, type),
                                  .thin = b.random(40, 4, type),
                                  .thin_weights = random_factor(b, 4, 75, forward, type, 6)});
      });
    }
  }
}

TEST(CachedAttention, TakesGroupsOfHeadsSharedPromptsWindowsAndCaps) {
  // The third and fourth go on from the second's prompt. The last is a part of a prompt.
  const std::vector<Segment> segments = {
      {0, 1, 0, 2},    {1, 1, 2, 129, 0, 2, 70}, {2, 1, 131, 71, 0, 2, 70}, {3, 1, 202, 192, 0, 2, 70},
      {4, 1, 394, 64}, {5, 3, 458, 20}};
  for (const DType type : kActivationTypes) {
    for (const auto [head_dim, group] : {std::array<int64_t, 2>{16, 1}, {64, 3}, {80, 4}, {128, 7}, {24, 2}}) {
      for (const auto& [window, cap] : {std::pair{0, 0.0F}, {1, 0.0F}, {77, 1.5F}}) {
        expect_same(type, [&](Bench& b) {
          const Matrix cache = b.random(478, 4 * head_dim, type);
          for (const int64_t row : {131, 202}) b.kernels.copy(cache.row_range(2, 70), cache.row_range(row, 70));
          b.kernels.attention({.query = b.random(8, 2 * group * head_dim, type),
                               .key = cache.col_range(0, 2 * head_dim),
                               .value = cache.col_range(2 * head_dim, 2 * head_dim),
                               .out = b.random(8, 2 * group * head_dim, type),
                               .log_sum_exp = b.random(8, 2 * group),
                               .segments = segments,
                               .head_dim = head_dim,
                               .scale = 1 / std::sqrt(static_cast<float>(head_dim)),
                               .window = window,
                               .score_cap = cap});
        });
      }
    }
  }
}

TEST(CachedAttention, GivesAQueryWhatItGetsInAWholeText) {
  for_each_target([](Kernels& kernels) {
    Bench b(kernels);
    constexpr int64_t kTokens = 150;
    Attention call{.query = b.random(kTokens, 192),
                   .key = b.random(kTokens, 64),
                   .value = b.random(kTokens, 64),
                   .log_sum_exp = b.random(kTokens, 6),
                   .head_dim = 32,
                   .scale = 0.17F};
    const auto attended = [&](const std::vector<Segment>& segments) {
      call.segments = segments;
      call.out = b.random(kTokens, call.query.cols);
      kernels.attention(call);
      return b.read(call.out);
    };
    std::vector<Segment> one_by_one;
    one_by_one.reserve(kTokens);
    for (int64_t token = 0; token < kTokens; ++token) one_by_one.push_back({token, 1, 0, token + 1});
    // With AVX2, where the matmuls before it give a row the same bits in any batch, so does this.
    const float tolerance = hwy::SupportedTargets() == HWY_AVX2 ? 0 : tolerance_of(DType::kF32);
    EXPECT_TRUE(is_near(attended(one_by_one), attended({{0, kTokens, 0, kTokens}}), tolerance));
  });
}

}  // namespace
}  // namespace shardtune::ops
