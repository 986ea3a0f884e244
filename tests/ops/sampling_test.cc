#include <numeric>

#include "ops/kernel_comparison.h"

namespace shardtune::ops {
namespace {

std::vector<float> sampled_from(Kernels& kernels, std::span<const float> logits, std::span<const RowSampling> rows) {
  std::vector<float> all;
  for (size_t row = 0; row < rows.size(); ++row) all.insert(all.end(), logits.begin(), logits.end());
  std::vector<float> out(rows.size() * kSampledSize);
  kernels.sample_tokens(host_matrix(std::span(all), std::ssize(rows)), rows,
                        host_matrix(std::span(out), std::ssize(rows)));
  return out;
}

std::vector<RowSampling> with_own_keys(const RowSampling& how, int64_t count) {
  std::vector rows(count, how);
  for (int64_t i = 0; i < count; ++i) rows[i].key = RandomStream(11).bits(i);
  return rows;
}

std::vector<float> normal_logits(int64_t ids, float deviation) {
  std::vector<float> logits(ids);
  for (int64_t id = 0; id < ids; ++id) logits[id] = deviation * RandomStream(3).normal(id);
  return logits;
}

TEST(SampleTokens, TheTunedFormChoosesAsThePortableOne) {
  const std::vector<int32_t> seen = {0, 2, 2, 0};
  std::vector<RowSampling> rows = with_own_keys({.seen = seen}, 48);
  for (size_t i = 0; RowSampling& row : rows) {
    row.is_greedy = i % 7 == 0;
    row.repetition_penalty = i % 5 < 2 ? 1.7F : 1;
    row.inverse_temperature = i % 2 == 0 ? 0.6F : 1.5F;
    row.top_k = std::array{0, 1, 20, 5000}[i / 12];
    row.top_p = std::array{1.0F, 0.8F, 0.0F}[i++ % 3];
  }
  for (const int64_t ids : {3, 16, 1031}) {
    expect_same_within(1e-6F, [&](Bench& b) {
      const Matrix out = b.random(std::ssize(rows), kSampledSize);
      b.kernels.sample_tokens(b.random(out.rows, ids, DType::kF32, 2), rows, out);
    });
  }
}

TEST(SampleTokens, DrawsFollowTheSoftmaxOfWhatIsKept) {
  constexpr int64_t kDraws = 20000;
  const std::vector<float> logits = normal_logits(21, 1);
  std::vector<float> sorted = logits;
  std::ranges::sort(sorted, std::greater());
  for (const int64_t kept : {21, 6}) {
    std::vector<double> want;
    want.reserve(logits.size());
    for (const float logit : logits) want.push_back(logit >= sorted[kept - 1] ? std::exp(0.8 * logit) : 0);
    const double scale = kDraws / std::accumulate(want.begin(), want.end(), 0.0);
    const auto rows = with_own_keys({.inverse_temperature = 0.8F, .is_greedy = false, .top_k = kept}, kDraws);
    for_each_form([&](Kernels& kernels) {
      const std::vector<float> out = sampled_from(kernels, logits, rows);
      std::vector<double> counts(logits.size());
      for (int64_t row = 0; row < kDraws; ++row) ++counts.at(static_cast<size_t>(out[row * kSampledSize]));
      double chi_square = 0;
      for (size_t id = 0; id < logits.size(); ++id) {
        if (want[id] > 0 || counts[id] > 0) chi_square += std::pow(counts[id] - scale * want[id], 2) / scale / want[id];
      }
      // What one sample in a thousand exceeds, with 20 and 5 degrees of freedom.
      EXPECT_LT(chi_square, kept == 21 ? 45.3 : 20.5);
    });
  }
}

// A cumulative sum over so flat a distribution would give another token in most draws.
TEST(SampleTokens, RoundingSeldomChangesADraw) {
  const std::vector<float> logits = normal_logits(50000, 0.5F);
  std::vector<float> rounded = logits;
  for (size_t id = 0; id < rounded.size(); ++id) rounded[id] += id < rounded.size() / 2 ? 1e-4F : -1e-4F;
  const std::vector<RowSampling> rows = with_own_keys({.is_greedy = false}, 100);
  const std::unique_ptr<Kernels> kernels = make_tuned_kernels();
  const std::vector<float> first = sampled_from(*kernels, logits, rows);
  const std::vector<float> second = sampled_from(*kernels, rounded, rows);
  for (size_t i = kSampledId; i < first.size(); i += kSampledSize) EXPECT_EQ(first[i], second[i]);
}

// Each of the others is below the last bit of the likeliest token's weight.
TEST(SampleTokens, TheUnlikelyTokensCountInTheLogProbabilityAndTheEntropy) {
  constexpr int64_t kOthers = 200000;
  std::vector<float> logits(1 + kOthers, -34);
  logits.front() = 0;
  const double others = kOthers * std::exp(-17.0);
  for_each_form([&](Kernels& kernels) {
    const std::vector<float> out = sampled_from(kernels, logits, std::array{RowSampling{.inverse_temperature = 0.5F}});
    EXPECT_NEAR(out[kSampledLogProb], -std::log1p(others), 1e-5);
    EXPECT_NEAR(out[kSampledEntropy], std::log1p(others) + 17 * others / (1 + others), 1e-5);
  });
}

TEST(SampleTokens, ExtremeSettingsStayFinite) {
  constexpr float kMost = std::numeric_limits<float>::max();
  constexpr float kLeast = std::numeric_limits<float>::min();
  const std::vector<float> logits = {-9, 8, 7, 1};
  const std::vector<int32_t> seen = {0, 2};
  const std::vector<RowSampling> rows = {{.inverse_temperature = kMost, .is_greedy = false},
                                         {.inverse_temperature = kLeast, .is_greedy = false, .top_k = 1},
                                         {.repetition_penalty = kMost, .seen = seen},
                                         {.repetition_penalty = kLeast, .seen = seen, .is_greedy = false}};
  for_each_form([&](Kernels& kernels) {
    const std::vector<float> out = sampled_from(kernels, logits, rows);
    for (size_t row = 0; row < rows.size(); ++row) EXPECT_EQ(out[row * kSampledSize], row < 3 ? 1 : 2);
    EXPECT_TRUE(std::ranges::all_of(out, [](float value) { return std::isfinite(value); }));
  });
}

TEST(SampleTokens, ARowThatIsNotFiniteGetsNoToken) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for_each_form([&](Kernels& kernels) {
    Bench b(kernels);
    const Matrix logits = b.random(4, 37);
    for (int64_t row = 0; const float value : {std::nanf(""), kInfinity, -kInfinity}) b.set(logits, row++, 36, value);
    const Matrix out = b.random(4, kSampledSize);
    kernels.sample_tokens(logits, with_own_keys({.is_greedy = false, .top_p = 0.9F}, 4), out);
    for (int64_t row = 0; row < 4; ++row) EXPECT_EQ(out.row<float>(row)[kSampledId] < 0, row < 3);
  });
}

}  // namespace
}  // namespace shardtune::ops
