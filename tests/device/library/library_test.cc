// What a GPU leaves to cuBLAS and ATen, against the portable kernels and by its launches, on the stand-in device.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>
#include <functional>

#include "device/emulator/emulator.h"
#include "device/stand_in/launch.h"
#include "device/stand_in/operators.h"
#include "device/stand_in/streams.h"
#include "ops/gpu.h"
#include "ops/gpu/fused/trial.h"

namespace shardtune::testing {
namespace {

using ops::DType;
using ops::Matrix;
using ops::Segment;
using ops::Write;
using ops::gpu::Trial;

// Of the portable form in fp32 against one that rounds its probabilities, or a product, to bf16.
constexpr float kBf16Tolerance = 2e-2F;

int64_t all_launches() {
  int64_t count = stand_in::operators_run();
  for (const std::string& kernel : emulator::kernel_names()) count += stand_in::launches_of(kernel);
  return count;
}

// Makes its operands, and returns the calls to compare and count.
using Case = std::function<std::function<void()>(Trial&)>;

// Returns the launches of the GPU's own form, which must never wait for the device.
int64_t expect_as_portable(DType type, const Case& prepare, const char* capability = "90") {
  setenv("STAND_IN_CAPABILITY", capability, 1);  // NOLINT(concurrency-mt-unsafe)
  ops::set_threads(1);
  const std::unique_ptr<ops::Kernels> own = ops::make_gpu_kernels();
  const std::unique_ptr<ops::Kernels> portable = ops::make_gpu_kernels(ops::GpuForms::kPortable);
  Trial reference(*portable, {.type = type});
  prepare(reference)();
  portable->finish();

  Trial tested(*own, {.type = type});
  tested.tolerance = type == DType::kF32 ? 1e-4F : kBf16Tolerance;
  const std::function<void()> run = prepare(tested);
  const int64_t before = all_launches();
  const int64_t waits = stand_in::waits();
  run();
  const int64_t launches = all_launches() - before;
  EXPECT_EQ(stand_in::waits(), waits);
  own->finish();
  EXPECT_EQ(tested.difference_from(reference).value_or(""), "");
  return launches;
}

std::vector<Segment> packed(const std::vector<int64_t>& lengths) {
  std::vector<Segment> samples;
  for (int64_t first = 0; const int64_t length : lengths) {
    samples.push_back({first, length, first, length});
    first += length;
  }
  return samples;
}

int64_t tokens_of(const std::vector<Segment>& segments) {
  return segments.back().first_query + segments.back().queries;
}

// A root with branches from its middle and its end, one of which has its own, and then a sample that shares nothing.
std::vector<Segment> forest(int64_t root_rows, int64_t further_branches = 0) {
  std::vector<Segment> segments = packed({root_rows});
  const auto add = [&](int64_t parent, int64_t parent_rows, int64_t rows) {
    const int64_t first = tokens_of(segments);
    const int64_t before = parent < 0 ? 0 : segments[parent].first_position() + parent_rows;
    segments.push_back({first, rows, first, before + rows, 0, 0, 0, parent, parent_rows});
  };
  add(0, root_rows, 9);
  add(1, 1, 1);
  add(0, 2, 14);
  for (int64_t i = 0; i < further_branches; ++i) add(0, root_rows - 1, 3);
  add(-1, 0, 5);
  return segments;
}

// Four query heads on two key heads, as parts of one projection.
struct AttentionForm {
  std::vector<Segment> segments;
  int64_t head_dim = 8;
  int64_t window = 0;
  float cap = 0;
  float dropout = 0;
  int64_t cache_rows = 0;  // Unless 0, there is no backward pass.
};

Case attention_of(const AttentionForm& form) {
  return [form](Trial& t) {
    const int64_t tokens = tokens_of(form.segments);
    const int64_t keys = 2 * form.head_dim;
    const Matrix all = t.normal(tokens, 4 * keys, t.type);
    const Matrix grads = t.normal(tokens, 4 * keys, t.type);
    const Matrix grad_out = t.normal(tokens, 2 * keys, t.type);
    // Backward would magnify the last bit of forward's result, in which the forms may differ.
    const Matrix same_out = t.normal(tokens, 2 * keys, t.type, 0.3F);
    const Matrix own_rows = all.col_range(2 * keys, 2 * keys);
    const Matrix seen = form.cache_rows > 0 ? t.normal(form.cache_rows, 2 * keys, t.type) : own_rows;
    ops::Attention call{.query = all.col_range(0, 2 * keys),
                        .key = seen.col_range(0, keys),
                        .value = seen.col_range(keys, keys),
                        .out = t.normal(tokens, 2 * keys, t.type),
                        .log_sum_exp = t.normal(tokens, 4),
                        .head_dim = form.head_dim,
                        .scale = 1 / std::sqrt(static_cast<float>(form.head_dim)),
                        .window = form.window,
                        .score_cap = form.cap,
                        .dropout = form.dropout,
                        .draw = {t.integers(tokens, 1, 0, 1 << 30), 7}};
    return [=, &t]() mutable {
      call.segments = form.segments;
      if (form.cache_rows > 0) t.kernels.append_to_cache(own_rows, call.segments, seen);
      t.kernels.attention(call);
      if (form.cache_rows > 0) return;
      call.out = same_out;
      t.kernels.attention_backward(call, {grad_out, grads.col_range(0, 2 * keys), grads.col_range(2 * keys, keys),
                                          grads.col_range(3 * keys, keys)});
    };
  };
}

// Texts in a cache with spare rows, the last of them far on.
std::vector<Segment> continued(const std::array<int64_t, 4>& queries) {
  constexpr std::array<int64_t, 4> kCacheRows = {0, 40, 90, 5000};
  constexpr std::array<int64_t, 4> kCached = {20, 0, 3, 11};
  std::vector<Segment> texts;
  for (int64_t text = 0, first = 0; text < 4; first += queries[text++])
    texts.push_back({first, queries[text], kCacheRows[text], kCached[text] + queries[text], 3 - text});
  return texts;
}

TEST(FlashAttention, ServesPackedSamplesInAFewLaunches) {
  for (const int64_t window : {0, 5}) {
    EXPECT_LE(expect_as_portable(DType::kBF16, attention_of({packed({9, 1, 30}), 8, window})), 10);
    EXPECT_LE(expect_as_portable(DType::kBF16, attention_of({packed({1, 1, 1}), 8, window})), 10);
  }
}

TEST(FlashAttention, TakesVeryManySamplesBackwardInSeveralCalls) {
  const int64_t few = expect_as_portable(DType::kBF16, attention_of({packed(std::vector<int64_t>(128, 3))}));
  const int64_t many = expect_as_portable(DType::kBF16, attention_of({packed(std::vector<int64_t>(200, 3))}));
  EXPECT_GT(many, few);
  EXPECT_LT(many, 2 * few);
}

TEST(FlashAttention, ServesPromptsAndSingleTokensOverACache) {
  ops::make_gpu_kernels();  // The start-up check launches every kernel.
  const int64_t tiles = stand_in::launches_of("WeighKeys");
  for (const int64_t window : {0, 1, 6}) {
    for (const std::vector<Segment>& texts : {continued({1, 1, 1, 1}), continued({1, 12, 9, 2})})
      EXPECT_LE(
          expect_as_portable(DType::kBF16, attention_of({.segments = texts, .window = window, .cache_rows = 5020})), 8);
  }
  EXPECT_EQ(stand_in::launches_of("WeighKeys"), tiles);
}

TEST(TiledAttention, TakesManySamplesInOneTile) {
  const std::vector<Segment> samples = packed(std::vector<int64_t>(40, 3));
  EXPECT_LE(expect_as_portable(DType::kF32, attention_of({samples})), 24);
  EXPECT_LE(expect_as_portable(DType::kBF16, attention_of({.segments = samples, .cap = 2})), 24);
  EXPECT_LE(expect_as_portable(DType::kBF16, attention_of({.segments = samples, .dropout = 0.3F})), 24);
}

TEST(TiledAttention, CutsALongSampleIntoTiles) {
  const std::vector<Segment> samples = packed({5, 600, 20});
  EXPECT_LE(
      expect_as_portable(DType::kF32, attention_of({.segments = samples, .head_dim = 4, .cap = 2, .dropout = 0.1F})),
      33);
  EXPECT_LE(expect_as_portable(DType::kF32, attention_of({samples, 4, /*window=*/70})), 33);
}

TEST(TiledAttention, ServesWideHeadsAndTuring) {
  expect_as_portable(DType::kBF16, attention_of({packed({7, 12}), 264}));
  expect_as_portable(DType::kBF16, attention_of({packed({7, 12})}), "75");
}

TEST(TiledAttention, ServesACache) {
  for (const int64_t window : {0, 6}) {
    for (const std::vector<Segment>& texts : {continued({1, 1, 1, 1}), continued({1, 12, 9, 2})})
      EXPECT_LE(expect_as_portable(DType::kBF16,
                                   attention_of({.segments = texts, .window = window, .cap = 2, .cache_rows = 5020})),
                14);
  }
}

TEST(Trees, AreAttendedToInAFewMoreLaunchesHoweverManyBranchesTheyHave) {
  for (const DType type : {DType::kBF16, DType::kF32}) {
    const int64_t flat = expect_as_portable(type, attention_of({packed({20, 9, 14})}));
    const int64_t few = expect_as_portable(type, attention_of({forest(20)}));
    EXPECT_LE(few, flat + 20);
    EXPECT_EQ(expect_as_portable(type, attention_of({forest(20, /*further_branches=*/5)})), few);
    expect_as_portable(type, attention_of({.segments = forest(20), .window = 5}));
    expect_as_portable(type, attention_of({.segments = forest(20), .cap = 2}));
  }
}

TEST(Trees, AreAttendedToInTurnsIfTheirKeysAreManyTimesTheirRows) {
  for (const DType type : {DType::kBF16, DType::kF32}) {
    EXPECT_GT(expect_as_portable(type, attention_of({forest(90, /*further_branches=*/8)})),
              expect_as_portable(type, attention_of({forest(90)})));
  }
}

TEST(Trees, AreConvolved) {
  for (const DType type : {DType::kBF16, DType::kF32}) {
    const std::vector<Segment> segments = forest(20, /*further_branches=*/2);
    expect_as_portable(type, [&](Trial& t) {
      const auto by_token = [&] { return t.normal(tokens_of(segments), 24, type); };
      const ops::Convolution call{by_token(), t.normal(24, 4), t.normal(1, 24), by_token(), /*silu=*/true, segments};
      const ops::ConvolutionGradients grads{by_token(), by_token(), t.normal(24, 4), t.normal(1, 24)};
      return [=, &t] {
        t.kernels.convolution(call);
        t.kernels.convolution_backward(call, grads);
      };
    });
  }
}

TEST(Matmul, AddsToAnFp32PartOfAMatrixInOneLaunch) {
  for (const int64_t rows : {1, 13}) {
    const Case products = [=](Trial& t) {
      const Matrix in = t.normal(rows, 24, t.type);
      const Matrix weight = t.normal(9, 24, t.type);
      const Matrix out = t.normal(rows, 30);
      return [=, &t] {
        t.kernels.matmul(in, transposed(weight), out.col_range(2, 9), Write::kAdd, 0.5F);
        t.kernels.matmul(in, transposed(weight), out.col_range(20, 9), Write::kOverwrite, 2);
      };
    };
    EXPECT_EQ(expect_as_portable(DType::kBF16, products), 2);
    expect_as_portable(DType::kBF16, products, "75");
  }
}

TEST(Matmul, ConvertsNoWeightForAFewRows) {
  const auto product = [](int64_t rows) -> Case {
    return [=](Trial& t) {
      const Matrix in = t.normal(rows, 24);
      const Matrix weight = t.normal(9, 24, DType::kBF16);
      const Matrix out = t.normal(rows, 9);
      return [=, &t] { t.kernels.matmul(in, transposed(weight), out); };
    };
  };
  EXPECT_EQ(expect_as_portable(DType::kF32, product(6)), 1);
  EXPECT_EQ(expect_as_portable(DType::kF32, product(40)), 2);
}

TEST(Matmul, ConvertsALargeWeightInParts) {
  const Case product = [](Trial& t) {
    const auto filled = [&](int64_t rows, int64_t cols, DType type) {
      return t.generated(rows, cols, type, [](const RandomStream&, int64_t row, int64_t col) {
        return static_cast<float>((row + 3 * col) % 7 - 3);
      });
    };
    const Matrix in = filled(1, 1 << 16, DType::kF32);
    const Matrix weight = filled(1 << 16, 130, DType::kBF16);
    const Matrix out = t.normal(1, 130);
    return [=, &t] { t.kernels.matmul(in, weight, out, Write::kAdd); };
  };
  EXPECT_EQ(expect_as_portable(DType::kF32, product), 4);
}

TEST(Matmul, TakesAdditionsThatFillItsOutputOrLeaveGaps) {
  using Parts = std::vector<std::pair<int64_t, int64_t>>;
  for (const Parts& parts :
       {Parts{{0, 4}, {4, 8}}, Parts{{0, 4}, {8, 4}}, Parts{{0, 12}, {0, 12}}, Parts{{0, 8}, {4, 8}}}) {
    const Case product = [&](Trial& t) {
      const ops::WeightMatmul call{t.normal(5, 16), transposed(t.normal(12, 16)), t.normal(5, 12)};
      std::vector<ops::ThinMatmul> additions;
      for (const auto& [first, width] : parts) additions.push_back({t.normal(5, 2), t.normal(2, width), first, 0.5F});
      return [=, &t] { t.kernels.multiply_by_weight({call.in, call.weight, call.out, call.write, false, additions}); };
    };
    EXPECT_EQ(expect_as_portable(DType::kF32, product), 3);
  }
}

TEST(DroppedMatmul, TakesAGroupsModulesTogether) {
  const Case products = [](Trial& t) {
    static constexpr std::array<uint32_t, 3> kSites = {1, 2, 3};
    const Matrix room = t.normal(11, 80, t.type);
    const ops::DroppedMatmul call{t.normal(11, 24, t.type),
                                  t.normal(12, 24, t.type),
                                  t.normal(11, 12, t.type),
                                  t.integers(11, 1, 0, 1 << 30),
                                  kSites,
                                  0.25F,
                                  room};
    const Matrix grad_a = t.normal(12, 24);
    const Matrix grad_in = t.normal(11, 24);
    return [=, &t] {
      t.kernels.dropped_matmul(call);
      t.kernels.dropped_matmul_backward(call, grad_a, Write::kOverwrite, grad_in);
      t.kernels.zero(room);
    };
  };
  EXPECT_EQ(expect_as_portable(DType::kBF16, products), 2 + 4 + 1);
}

// Twelve experts, two of which have no rows.
Case grouped_products() {
  return [](Trial& t) {
    static constexpr std::array<int64_t, 13> kStarts = {0, 3, 3, 4, 9, 11, 12, 15, 17, 18, 20, 23, 23};
    const Matrix in = t.normal(23, 16, t.type);
    const Matrix weights = t.normal(int64_t{12} * 8, 16, t.type);
    const Matrix out = t.normal(23, 8, t.type);
    const Matrix grad_in = t.normal(23, 16);
    const Matrix grad_weights = t.normal(int64_t{12} * 8, 16);
    return [=, &t] {
      t.kernels.grouped_matmul({{kStarts}, in, transposed(weights), out});
      t.kernels.grouped_matmul({{kStarts}, out, weights, grad_in, Write::kAdd, 0.5F});
      t.kernels.grouped_outer_product({kStarts}, out, in, grad_weights, Write::kOverwrite, 2);
    };
  };
}

TEST(GroupedMatmul, UsesAtenWhereThatHasAKernel) {
  for (const char* capability : {"90", "100"})
    EXPECT_LE(expect_as_portable(DType::kBF16, grouped_products(), capability), 12);
}

TEST(GroupedMatmul, IsOneMatmulForEachExpertElsewhere) {
  for (const char* capability : {"80", "89", "120"})
    EXPECT_EQ(expect_as_portable(DType::kBF16, grouped_products(), capability), 3 * 10 + 2);
}

Case recurrence_of(const std::vector<Segment>& segments, bool is_delta_rule, bool generates) {
  return [=](Trial& t) {
    const auto by_token = [&](int64_t cols) { return t.normal(tokens_of(segments), cols); };
    const auto by_head = [&] { return t.normal(1, 4); };
    ops::Recurrence call{.query = by_token(12),
                         .key = by_token(12),
                         .value = by_token(20),
                         .rate = by_token(4),
                         .strength = is_delta_rule ? by_token(4) : Matrix(),
                         .log_decay = t.uniform(1, 4, -5, -1),
                         .rate_bias = by_head(),
                         .skip = is_delta_rule ? Matrix() : by_head(),
                         .out = by_token(20),
                         .key_dim = 6,
                         .states = generates ? t.normal(4, int64_t{4} * 6 * 5) : Matrix()};
    const ops::RecurrenceGradients grads{by_token(20), by_token(12), by_token(12),
                                         by_token(20), by_token(4),  is_delta_rule ? by_token(4) : Matrix(),
                                         by_head(),    by_head(),    is_delta_rule ? Matrix() : by_head()};
    return [=, &t]() mutable {
      call.segments = segments;
      t.kernels.recurrence(call);
      if (!generates) t.kernels.recurrence_backward(call, grads);
    };
  };
}

TEST(Recurrence, TakesNoMoreLaunchesForMoreSamples) {
  for (const bool is_delta_rule : {true, false}) {
    const auto launches = [&](const std::vector<int64_t>& lengths) {
      return expect_as_portable(DType::kF32, recurrence_of(packed(lengths), is_delta_rule, /*generates=*/false));
    };
    EXPECT_EQ(launches({60, 180, 128, 64, 190, 55}), launches({64, 192, 128}));
    launches({3, 70, 1, 9});
  }
}

TEST(Trees, AreScanned) {
  for (const bool is_delta_rule : {true, false})
    expect_as_portable(DType::kF32, recurrence_of(forest(70), is_delta_rule, /*generates=*/false));
}

TEST(Recurrence, ContinuesTexts) {
  for (const bool is_delta_rule : {true, false}) {
    expect_as_portable(DType::kF32, recurrence_of(continued({60, 130, 1, 120}), is_delta_rule, /*generates=*/true));
    EXPECT_EQ(expect_as_portable(DType::kF32, recurrence_of(continued({1, 1, 1, 1}), is_delta_rule, true)), 2);
  }
}

}  // namespace
}  // namespace shardtune::testing
