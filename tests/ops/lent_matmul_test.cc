// The matmuls of a round of sampling: straight from NF4 codes, and from a weight that was rounded to 8 bits ahead.
#include "ops/int8.h"
#include "ops/kernel_comparison.h"

namespace shardtune::ops {
namespace {

// A random weight [outputs, inputs] in NF4, and zeroed room for its values, which the forms need not agree on.
struct Nf4Weight {
  Nf4Weight(Bench& b, int64_t outputs, int64_t inputs, DType type) : arena(b.kernels) {
    const Matrix values = arena.matrix(outputs, inputs, DType::kF32);
    b.kernels.copy(b.random(outputs, inputs), values);
    coded = {arena.matrix(values.size() / kBlockElements, block_words(Code::kNf4), DType::kI32)};
    b.kernels.quantise(Code::kNf4, values.shaped(coded.words.rows, kBlockElements), coded.words);
    room = arena.matrix(outputs, inputs, type);
  }

  Arena arena;
  CodedWeight coded;
  Matrix room;
};

Matrix rounded_ahead(Kernels& kernels, Arena& arena, const Operand& weight) {
  const Matrix words = arena.matrix(int8::kept_rows(weight.cols()), int8::kept_words(weight.rows()), DType::kI32);
  kernels.round_to_int8(weight, words);
  return words;
}

TEST(Nf4Matmuls, MatchDecodingAndMultiplying) {
  // Rows, outputs and inputs: rows that start inside a block, every remainder of a tile, several parts of the depth,
  // and then too many rows and a depth that is not whole groups, which are decoded first.
  constexpr std::array<std::array<int64_t, 3>, 8> kCases = {{{1, 4, 64},
                                                             {1, 100, 1088},
                                                             {2, 5, 256},
                                                             {7, 52, 192},
                                                             {5, 1, 2304},
                                                             {kMostRowsOnCodes, 8, 320},
                                                             {kMostRowsOnCodes + 1, 8, 64},
                                                             {3, 8, 96}}};
  for (const DType type : kActivationTypes) {
    expect_same(type, [&](Bench& b) {
      for (const auto [m, n, k] : kCases) {
        const Nf4Weight weight(b, n, k, type);
        const std::array additions = {
            ThinMatmul{b.random(m, 3, type), transposed(b.random(n - n / 2, 3, type)), n / 2, 2}};
        const Matrix in = b.random(m, k, type);
        b.kernels.multiply_by_codes({in, transposed(weight.room), b.random(m, n, type)}, weight.coded);
        b.kernels.multiply_by_codes({in, transposed(weight.room), b.random(m, n, type), Write::kAdd, false, additions},
                                    weight.coded);
      }
    });
  }
}

TEST(Nf4Matmuls, UseTheVeryValuesThatTrainingDoesAndDecodeNothing) {
  constexpr int64_t kInputs = int64_t{3} * 64;
  constexpr int64_t kOutputs = 8;
  std::vector<float> identity(kInputs * kInputs);
  for (int64_t i = 0; i < kInputs; ++i) identity[i * kInputs + i] = 1;
  for_each_target([&](Kernels& kernels) {
    for (const DType type : kActivationTypes) {
      for (const int64_t rows : {1, 16}) {
        Bench b(kernels);
        const Nf4Weight weight(b, kOutputs, kInputs, type);
        const Matrix in = b.from(identity, kInputs, type);
        const Matrix out = b.random(kInputs, kOutputs);
        for (int64_t first = 0; first < kInputs; first += rows) {
          kernels.multiply_by_codes({in.row_range(first, rows), transposed(weight.room), out.row_range(first, rows)},
                                    weight.coded);
        }
        EXPECT_EQ(b.read(weight.room), std::vector<float>(weight.room.size()));
        kernels.dequantise(Code::kNf4, weight.coded.words, weight.room.shaped(weight.coded.words.rows, kBlockElements));
        const Matrix wanted = b.random(kInputs, kOutputs);
        kernels.transpose(weight.room, wanted);
        EXPECT_EQ(b.read(out), b.read(wanted)) << rows << " rows in " << name_of(type);
      }
    }
  });
}

TEST(Nf4Matmuls, ARowDependsOnNeitherThreadsNorOtherRows) {
  for_each_target([](Kernels& kernels) {
    Bench b(kernels);
    const Nf4Weight weight(b, 200, 1088, DType::kF32);
    const Matrix in = b.random(11, 1088);
    const auto last_of = [&](int64_t rows) {
      const Matrix out = b.random(rows, 200);
      kernels.multiply_by_codes({in.row_range(in.rows - rows, rows), transposed(weight.room), out}, weight.coded);
      return b.read(out.row_range(rows - 1, 1));
    };
    set_threads(1);
    const std::vector<float> alone = last_of(1);
    for (const int threads : {2, 3, 11}) {
      set_threads(threads);
      EXPECT_EQ(last_of(threads), alone) << threads;
    }
  });
  set_threads(2);
}

TEST(Int8Matmuls, AWeightThatIsRoundedAheadGivesTheSameBits) {
  constexpr std::array<std::array<int64_t, 3>, 6> kCases = {
      {{1, 17, 64}, {1, 70, 2200}, {4, 5, 1}, {16, 531, 130}, {50, 37, 1100}, {9, 1, 65}}};
  for_each_form([&](Kernels& kernels) {
    Bench b(kernels);
    Arena arena(kernels);
    for (const auto [m, n, k] : kCases) {
      // The last rank is too deep to be fused.
      for (const int64_t rank : {3, 64, 65}) {
        const Operand weight = random_factor(b, k, n, /*transposed=*/rank != 64, kWeightTypes[rank % 3]);
        const std::array additions = {ThinMatmul{b.random(m, rank), transposed(b.random(n - n / 2, rank)), n / 2, 2}};
        WeightMatmul call{b.random(m, k), weight,   b.random(m, n), rank == 3 ? Write::kAdd : Write::kOverwrite,
                          true,           additions};
        const Matrix wanted = b.random(m, n);
        kernels.copy(call.out, wanted);
        kernels.multiply_by_int8(call, rounded_ahead(kernels, arena, weight));
        const Matrix got = std::exchange(call.out, wanted);
        kernels.multiply_by_weight(call);
        // ATen's sums depend on how an operand lies in memory.
        const float tolerance = &kernels == &kernels.portable() ? tolerance_of(DType::kF32) : 0;
        EXPECT_TRUE(is_near(b.read(got), b.read(wanted), tolerance)) << m << " x " << n << " x " << k;
      }
    }
  });
}

}  // namespace
}  // namespace shardtune::ops
