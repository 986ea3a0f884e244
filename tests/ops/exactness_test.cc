// What train.exact rests on: sums in fixed point, and matmuls that the number of threads does not change.
#include <future>
#include <limits>

#include "ops/fixed_point.h"
#include "ops/kernel_comparison.h"

namespace shardtune::ops {
namespace {

using Words = std::vector<int32_t>;

// Of fp32 vectors, in one call.
Words fixed_sum(std::span<const std::vector<float>> terms, double limit) {
  std::vector<Matrix> vectors;
  for (const std::vector<float>& term : terms) vectors.push_back(host_matrix(std::span(term)));
  Words sums(kFixedWords * terms.front().size(), -1);
  sum_fixed(vectors, limit, host_matrix(std::span(sums)), Write::kOverwrite);
  return sums;
}

std::vector<float> as_floats(const Words& sums) {
  std::vector<float> values(sums.size() / kFixedWords);
  fixed_to_float(host_matrix(std::span(sums)), host_matrix(std::span(values)));
  return values;
}

TEST(FixedPoint, SumsAreTheSameInAnyOrderAndLoseNoSmallTerm) {
  std::vector terms(5, std::vector<float>(17'000));
  for (size_t term = 0; term < terms.size(); ++term) {
    const RandomStream random(term);
    for (size_t i = 0; i < terms[term].size(); ++i)
      terms[term][i] = std::ldexp(random.normal(i), 8 - static_cast<int>(random.at("size").bits(i) % 60));
  }
  const double limit = fixed_limit(std::ssize(terms));
  for_each_target([&](Kernels& /*tuned*/) {
    const Words all = fixed_sum(terms, limit);
    const std::vector<float> values = as_floats(all);
    for (size_t i = 0; i < values.size(); ++i) {
      long double units = 0;
      for (const std::vector<float>& term : terms) units += std::nearbyint(term[i] / kFixedUnit);
      ASSERT_EQ(values[i], static_cast<float>(static_cast<double>(units) * kFixedUnit)) << "element " << i;
    }

    // As two ranks would, one of them in two passes.
    Words first = fixed_sum(std::array{terms[4], terms[1]}, limit);
    const Words second = fixed_sum(std::array{terms[2], terms[0]}, limit);
    const Matrix own = host_matrix(std::span(first));
    sum_fixed(std::array{host_matrix(std::span(terms[3]))}, limit, own, Write::kAdd);
    add_fixed(std::array{host_matrix(std::span(second)), own}, own);
    EXPECT_EQ(first, all);
  });
}

TEST(FixedPoint, ATermThatCouldOverflowMakesTheSumNaNForGood) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  const double limit = fixed_limit(4);
  const auto too_large = static_cast<float>(limit);
  const float largest = std::nextafter(too_large, 0.0F);
  const std::vector<float> wild = {largest, -largest, too_large, -too_large, 1e30F, kInfinity, NAN, 1};
  const std::vector<float> tame = {largest, -largest, -1, 1, -1, 1, 1, 1};
  for_each_target([&](Kernels& /*tuned*/) {
    Words twice_wild = fixed_sum(std::array{wild, tame}, limit);
    const Matrix sums = host_matrix(std::span(twice_wild));
    add_fixed(std::array{sums, sums}, sums);
    const std::vector<float> values = as_floats(twice_wild);
    EXPECT_EQ((std::array{values[0], values[1], values[7]}), (std::array{4 * largest, -4 * largest, 4.0F}));
    for (size_t i = 2; i < 7; ++i) EXPECT_TRUE(std::isnan(values[i])) << "element " << i;
  });
}

// [rows, depth, columns]: few rows, a weight's gradient with a long depth, and several tiles with remainders.
std::vector<std::vector<float>> products_on(Kernels& kernels) {
  constexpr std::array<std::array<int64_t, 3>, 4> kSizes = {
      {{3, 400, 150}, {50, 400, 40}, {20, 2500, 24}, {270, 70, 330}}};
  Bench b(kernels);
  std::vector<std::vector<float>> products;
  for (const auto& [rows, depth, cols] : kSizes) {
    for (const DType type : kActivationTypes) {
      for (const bool is_gradient : {false, true}) {
        const Matrix out = b.random(rows, cols);
        const Operand left = random_factor(b, rows, depth, is_gradient, type);
        kernels.matmul(left, random_factor(b, depth, cols, !is_gradient, type), out, Write::kAdd, 0.7F);
        products.push_back(b.read(out));
      }
    }
  }
  return products;
}

TEST(ThreadCount, ChangesNoBitOfAMatmulOnceTheLibrariesHaveOneThread) {
  for_each_target([](Kernels& tuned) {
    const auto with_threads = [&](int threads) {
      const auto multiply = [&] {
        set_threads(threads);
        run_libraries_on_one_thread();
        return products_on(tuned);
      };
      return std::async(std::launch::async, multiply).get();
    };
    const std::vector<std::vector<float>> alone = with_threads(1);
    for (const int threads : {2, 7}) EXPECT_TRUE(with_threads(threads) == alone) << threads << " threads";
    set_threads(2);
    const std::vector<std::vector<float>> usual = products_on(tuned);
    for (size_t i = 0; i < usual.size(); ++i) EXPECT_TRUE(is_near(alone[i], usual[i], tolerance_of(DType::kF32)));
  });
}

}  // namespace
}  // namespace shardtune::ops
