// The kernels of a mixture of experts: grouped matmuls, routing, and gpt-oss's gate.
#include <limits>
#include <set>

#include "ops/kernel_comparison.h"

namespace shardtune::ops {
namespace {

// Empty groups at both ends and between, a lone row, and enough rows for panels.
constexpr std::array<int64_t, 8> kStarts = {0, 0, 1, 8, 8, 141, 154, 154};
constexpr RowGroups kGroups{kStarts};
constexpr int64_t kGroupCount = kStarts.size() - 1;
constexpr int64_t kGroupedRows = kStarts.back();

// Columns and depth. Only even depths are taken as pairs of bf16, and the last two have several parts.
constexpr std::array<std::array<int64_t, 2>, 7> kExpertShapes = {
    {{70, 19}, {17, 64}, {5, 1}, {2, 2}, {300, 6}, {5, 401}, {9, 802}}};

GroupedMatmul random_grouped_matmul(Bench& b, std::array<int64_t, 2> shape, bool forward, DType type, DType weights) {
  const auto [cols, depth] = shape;
  return {.groups = kGroups,
          .in = b.random(kGroupedRows, depth, type),
          .weights = random_factor(b, depth, cols, forward, weights, kGroupCount),
          .out = b.random(kGroupedRows, cols, type),
          .write = forward ? Write::kOverwrite : Write::kAdd};
}

TEST(GroupedMatmuls, MultiplyInEveryOrientationAndType) {
  for (const DType type : kActivationTypes) {
    for (const bool forward : {false, true}) {
      expect_same(type, [&](Bench& b) {
        for (const DType weights : kWeightTypes) {
          for (const auto shape : kExpertShapes) {
            GroupedMatmul call = random_grouped_matmul(b, shape, forward, type, weights);
            call.scale = 0.5F;
            b.kernels.grouped_matmul(call);
          }
        }
      });
    }
  }
}

TEST(GroupedMatmuls, AddThinMatmuls) {
  for (const auto& [type, int8] : {std::pair{DType::kF32, false}, {DType::kF32, true}, {DType::kBF16, false}}) {
    for (const bool forward : {false, true}) {
      expect_same(type, [&](Bench& b) {
        for (const auto shape : {std::array<int64_t, 2>{37, 19}, {9, 802}}) {
          // The last two are too deep to be fused.
          for (const int64_t rank : {3, 64, 65, 66}) {
            GroupedMatmul call = random_grouped_matmul(b, shape, forward, type, DType::kBF16);
            call.int8 = int8;
            call.thin = b.random(kGroupedRows, rank, type);
            call.thin_weights = random_factor(b, rank, shape[0], forward, type, kGroupCount);
            call.thin_scale = 2;
            b.kernels.grouped_matmul(call);
          }
        }
      });
    }
  }
}

TEST(GroupedMatmuls, PairsOfBf16AreSummedInFp32) {
  for_each_target([](Kernels& kernels) {
    Bench b(kernels);
    for (const bool forward : {false, true}) {
      for (const auto shape : kExpertShapes) {
        GroupedMatmul call = random_grouped_matmul(b, shape, forward, DType::kBF16, DType::kBF16);
        const auto product = [&] {
          call.out = b.from(std::vector<float>(call.out.size(), 1), kGroupedRows, DType::kF32);
          kernels.grouped_matmul(call);
          return b.read(call.out);
        };
        const std::vector<float> of_pairs = product();
        call.in = b.from(b.read(call.in), kGroupedRows, DType::kF32);
        EXPECT_TRUE(is_near(of_pairs, product(), tolerance_of(DType::kF32))) << shape[0] << " x " << shape[1];
      }
    }
  });
}

TEST(GroupedMatmuls, OuterProductsOverwriteOrKeepTheMatricesOfEmptyGroups) {
  for (const DType type : kActivationTypes) {
    expect_same(type, [&](Bench& b) {
      for (const auto [rows, cols] : {std::array<int64_t, 2>{3, 70}, {70, 16}, {1, 1}, {37, 300}}) {
        for (const Write write : {Write::kOverwrite, Write::kAdd}) {
          b.kernels.grouped_outer_product(kGroups, b.random(kGroupedRows, rows, type),
                                          b.random(kGroupedRows, cols, type), b.random(kGroupCount * rows, cols), write,
                                          0.5F);
        }
      }
    });
  }
}

TEST(GroupedMatmuls, AnyNumberOfThreadsCoversOneLargeGroup) {
  const std::array<int64_t, 3> starts = {0, 1101, 1101};
  for (const int threads : {1, 3, 12}) {
    set_threads(threads);
    for (const DType type : kActivationTypes) {
      expect_same(type, [&](Bench& b) {
        const Matrix in = b.random(starts.back(), 20, type);
        const Matrix out = b.random(starts.back(), 18, type);
        b.kernels.grouped_outer_product({starts}, in, out, b.random(40, 18), Write::kAdd, 1);
        b.kernels.grouped_matmul({{starts}, in, b.random(40, 18, type), out, Write::kAdd});
      });
    }
  }
  set_threads(2);
}

TEST(GroupedMatmuls, ThereMayBeNoRowsAtAll) {
  const std::array<int64_t, 3> starts = {0, 0, 0};
  expect_same(DType::kF32, [&](Bench& b) {
    for (const DType type : kActivationTypes) {
      const Matrix none = b.random(1, 8, type).top(0);
      b.kernels.grouped_matmul({{starts}, none, b.random(16, 8, type), none});
      b.kernels.grouped_outer_product({starts}, none, none, b.random(16, 8), Write::kOverwrite, 1);
    }
  });
}

constexpr int64_t kRoutedExperts = 12;
constexpr auto kSigmoid = RoutingRule::Score::kSigmoid;
constexpr std::array kRoutingRules = {
    RoutingRule{},
    RoutingRule{.logit_scale = 0.3F, .renormalises = false, .scale = 2.5F},
    RoutingRule{.groups = 3, .open_groups = 2, .renormalises = false},
    RoutingRule{.score = kSigmoid, .logit_scale = 2, .eps = 0.1F},
    RoutingRule{.score = kSigmoid, .renormalises = false},
    RoutingRule{.score = kSigmoid, .groups = 4, .open_groups = 2, .group_leaders = 2, .eps = 1e-20F, .scale = 2.5F}};

Routing random_routing(Bench& b, const RoutingRule& rule, int64_t tokens, int64_t chosen) {
  return {rule, b.random(tokens, kRoutedExperts), b.random(tokens, chosen, DType::kI32), b.random(tokens, chosen)};
}

TEST(Routing, EveryRuleForwardAndBackward) {
  constexpr int64_t kTokens = 131;
  for (const RoutingRule& rule : kRoutingRules) {
    SCOPED_TRACE(&rule - kRoutingRules.data());
    expect_same(DType::kF32, [&](Bench& b) {
      for (const int64_t chosen : {1, 3, 6}) {
        for (const bool has_extras : {false, true}) {
          const auto extra = [&] { return has_extras ? b.random(1, kRoutedExperts) : Matrix(); };
          Routing call = random_routing(b, rule, kTokens, chosen);
          call.choice_bias = extra();
          call.expert_scales = extra();
          call.shares = extra();
          b.kernels.route(call);
          b.kernels.route_backward(call,
                                   {b.random(kTokens, chosen), extra(), b.random(kTokens, kRoutedExperts), extra()});
        }
      }
    });
  }
}

TEST(Routing, TheBiasAndTheGroupsChooseButOnlyTheScoresWeigh) {
  for_each_form([](Kernels& kernels) {
    Bench b(kernels);
    const float third = std::log(1.0F / 3);
    Routing call = random_routing(b, {.score = kSigmoid, .groups = 2, .group_leaders = 2, .scale = 3}, 1, 2);
    // The merits are 1, 0, 0 and 0.5, 0.75, 0.25: the best expert is in the weaker group.
    call.logits = b.from<float>({30, -30, -30, 0, third, third}, 1, DType::kF32);
    call.choice_bias = b.from<float>({0, 0, 0, 0, 0.5F, 0}, 1, DType::kF32);
    kernels.route(call);
    EXPECT_EQ(b.read(call.chosen), (std::vector<float>{4, 3}));
    EXPECT_TRUE(is_near(b.read(call.weights), std::vector<float>{1, 2}, tolerance_of(DType::kF32)));
  });
}

TEST(Routing, AnyLogitsChooseDifferentExperts) {
  constexpr float kHuge = std::numeric_limits<float>::infinity();
  for_each_form([](Kernels& kernels) {
    Bench b(kernels);
    for (const RoutingRule& rule : kRoutingRules) {
      for (const float odd : {std::nanf(""), kHuge, -kHuge, 0.0F}) {
        // Token t has t + 1 such logits.
        const Routing call = random_routing(b, rule, kRoutedExperts, 5);
        for (int64_t token = 0; token < kRoutedExperts; ++token) {
          for (int64_t i = 0; i <= token; ++i) b.set(call.logits, token, i * 5 % kRoutedExperts, odd);
        }
        kernels.route(call);
        for (int64_t token = 0; token < kRoutedExperts; ++token) {
          const std::set<int32_t> chosen(call.chosen.row<int32_t>(token), call.chosen.row<int32_t>(token) + 5);
          EXPECT_TRUE(chosen.size() == 5 && *chosen.begin() >= 0 && *chosen.rbegin() < kRoutedExperts)
              << "token " << token << " with logits of " << odd;
        }
      }
    }
  });
}

TEST(ClampedGate, HasItsFormulasValuesAndSlopes) {
  constexpr ClampedGate kKind{.alpha = 1.702F, .limit = 1.5F};
  constexpr int64_t kWidth = 101;
  const auto formula = [&](double gate, double up) {
    const double capped = std::min<double>(gate, kKind.limit);
    return (std::clamp<double>(up, -kKind.limit, kKind.limit) + 1) * capped / (1 + std::exp(-kKind.alpha * capped));
  };
  for_each_form([&](Kernels& kernels) {
    Bench b(kernels);
    const std::array pairs = {b.random(2, 2 * kWidth, DType::kF32, 2), b.random(2, 2 * kWidth)};
    const std::array outs = {b.random(2, kWidth), b.random(2, kWidth)};
    kernels.clamped_gate(pairs[0], outs[0], kKind);
    kernels.clamped_gate_backward(pairs[0], outs[1], pairs[1], kKind);
    const std::vector<float> in = b.read(pairs[0]);
    std::vector<float> values;
    std::vector<float> slopes;
    for (const double grad : b.read(outs[1])) {
      constexpr double kStep = 1e-6;
      const double gate = in[slopes.size()];
      const double up = in[slopes.size() + 1];
      values.push_back(static_cast<float>(formula(gate, up)));
      slopes.push_back(
          static_cast<float>(grad * (formula(gate + kStep, up) - formula(gate - kStep, up)) / (2 * kStep)));
      slopes.push_back(
          static_cast<float>(grad * (formula(gate, up + kStep) - formula(gate, up - kStep)) / (2 * kStep)));
    }
    EXPECT_TRUE(is_near(b.read(outs[0]), values, tolerance_of(DType::kF32)));
    EXPECT_TRUE(is_near(b.read(pairs[1]), slopes, tolerance_of(DType::kF32)));
  });
}

}  // namespace
}  // namespace shardtune::ops
