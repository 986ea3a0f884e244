// The matmuls in 8 bits on each kind of unit: AMX, VNNI and plain vectors.
#include "ops/int8.h"

#include "ops/cpu.h"
#include "ops/kernel_comparison.h"

namespace shardtune::ops {
namespace {

// Rows, columns and depth. Around one and two tiles of 16 rows, and past a group of 96. From one block to the seven
// with which AMX's ring of sums wraps and ends on an odd one, and then two parts of the depth.
constexpr std::array<std::array<int64_t, 3>, 9> kTileEdges = {{{1, 1, 1},
                                                               {15, 16, 64},
                                                               {16, 17, 65},
                                                               {17, 31, 192},
                                                               {31, 32, 255},
                                                               {32, 33, 320},
                                                               {49, 15, 384},
                                                               {97, 65, 447},
                                                               {33, 40, 1089}}};

// Returns every matrix that it made, one after the other.
std::vector<float> multiply_at_tile_edges(Bench& b) {
  Arena arena(b.kernels);
  for (const auto [m, n, k] : kTileEdges) {
    const Matrix in = b.random(m, k);
    const Operand weight = random_factor(b, k, n, /*transposed=*/m % 2 == 1, kWeightTypes[n % 3]);
    b.kernels.multiply_by_weight({in, weight, b.random(m, n), Write::kOverwrite, /*int8=*/true});
    const Matrix words = arena.matrix(int8::kept_rows(n), int8::kept_words(k), DType::kI32);
    b.kernels.round_to_int8(weight, words);
    b.kernels.multiply_by_int8({in, weight, b.random(m, n), Write::kAdd, /*int8=*/true}, words);
  }
  std::vector<float> all;
  for (const Matrix& made : b.made()) std::ranges::copy(b.read(made), std::back_inserter(all));
  return all;
}

TEST(Int8Units, MatchThePortableFormAtTheEdgesOfTiles) { expect_same(DType::kF32, multiply_at_tile_edges); }

TEST(Int8Units, GiveTheSameBitsAsEachOther) {
  const auto on_this_target = [] {
    const std::unique_ptr<Kernels> kernels = make_tuned_kernels();
    Bench b(*kernels);
    return multiply_at_tile_edges(b);
  };
  const int64_t supported = hwy::SupportedTargets();
  // SSE2 differs, having no fused multiply-add.
  if ((supported & HWY_AVX3) == 0) GTEST_SKIP() << "only one instruction set to compare; try ./run test-emulated";
  hwy::SetSupportedTargetsForTest(HWY_AVX2);
  const std::vector<float> wanted = on_this_target();
  for (const int64_t target : {HWY_AVX3, HWY_AVX3_ZEN4, HWY_AVX3_SPR}) {
    if ((supported & target) == 0) continue;
    hwy::SetSupportedTargetsForTest(target);
    EXPECT_TRUE(is_near(on_this_target(), wanted, 0)) << hwy::TargetName(target);
  }
  hwy::SetSupportedTargetsForTest(0);
}

// The sums of the codes, which take the biases out again, are then as large as they get.
TEST(Int8Units, TakeValuesOfOneSign) {
  for_each_target([](Kernels& kernels) {
    Bench b(kernels);
    constexpr int64_t kDepth = 3 * int8::kBlock;
    std::vector<float> values(2 * kDepth, 1);
    std::fill_n(values.begin(), kDepth, -1);
    const Matrix rows = b.from(values, 2, DType::kF32);
    const Matrix out = b.random(2, 2);
    kernels.multiply_by_weight({rows, transposed(rows), out, Write::kOverwrite, /*int8=*/true});
    const std::vector<float> got = b.read(out);
    EXPECT_EQ(got, (std::vector{got[0], -got[0], -got[0], got[0]}));
    // The bounds on the norms make each code about 31, and rounding moves it by up to a half.
    EXPECT_NEAR(got[0], kDepth, kDepth / 31.0);
  });
}

#ifdef __x86_64__
// Otherwise VNNI would stand in for it, and the tests above would pass without it.
TEST(Int8Units, AmxIsUsableWhereTheSystemHasEnabledIt) {
  EXPECT_EQ(has_amx(), __builtin_cpu_supports("amx-int8") != 0);
}
#endif

}  // namespace
}  // namespace shardtune::ops
