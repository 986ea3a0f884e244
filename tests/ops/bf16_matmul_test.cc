// The bf16 panels and AMX's schedule. Sums of small integers are exact in any order, so the results must be too.
#include "ops/tuned/bf16_matmul.h"

#include <hwy/base.h>

#include <cstring>
#include <deque>

#include "ops/kernel_comparison.h"
#include "ops/tuned/amx_schedule.h"

namespace shardtune::ops::tuned {
namespace {

float value_at(const Operand& operand, int64_t row, int64_t col) {
  if (operand.transposed) std::swap(row, col);
  const Matrix& matrix = operand.matrix;
  return matrix.type == DType::kF32 ? matrix.row<float>(row)[col]
                                    : hwy::F32FromBF16(matrix.row<hwy::bfloat16_t>(row)[col]);
}

void set_value(const Matrix& matrix, int64_t row, int64_t col, float value) {
  if (matrix.type == DType::kF32) {
    matrix.row<float>(row)[col] = value;
  } else {
    matrix.row<hwy::bfloat16_t>(row)[col] = hwy::BF16FromF32(value);
  }
}

// Matrices with an odd start and stride, among NaNs that spoil a result if they are read.
class Operands {
 public:
  // Integers from -3 to 3, or else fractions whose sums round.
  explicit Operands(bool integers = true) : integers_(integers) {}

  Matrix matrix(int64_t rows, int64_t cols, DType type = DType::kBF16) {
    const int64_t stride = (cols + 2) | 1;
    std::vector<std::byte>& memory = memory_.emplace_back((rows + 2) * stride * bytes_of(type), std::byte{0xff});
    const Matrix own = Matrix{memory.data(), type, Place::kHost, rows + 2, stride, stride}.row_range(1, rows);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t col = 1; col <= cols; ++col) {
        state_ = state_ * 1664525 + 1013904223;
        const auto integer = static_cast<float>(static_cast<int>((state_ >> 16) % 7) - 3);
        set_value(own, row, col, integers_ ? integer : std::ldexp(integer / 3, -static_cast<int>(state_ >> 28)));
      }
    }
    return own.col_range(1, cols);
  }

  Operand factor(int64_t rows, int64_t cols, bool transposed) {
    return {transposed ? matrix(cols, rows) : matrix(rows, cols), transposed};
  }

 private:
  bool integers_;
  uint32_t state_ = 1;
  std::deque<std::vector<std::byte>> memory_;
};

float dot(const Operand& a, const Operand& b, int64_t row, int64_t col) {
  float sum = 0;
  for (int64_t k = 0; k < a.cols(); ++k) sum += value_at(a, row, k) * value_at(b, k, col);
  return sum;
}

void multiply_plainly(const MatmulCall& call) {
  for (int64_t row = 0; row < call.out.rows; ++row) {
    for (int64_t col = 0; col < call.out.cols; ++col) {
      float sum = call.scale * dot(call.a, call.b, row, col);
      for (const ThinMatmul& thin : call.additions) {
        const int64_t own = col - thin.first_column;
        if (own >= 0 && own < thin.b.cols()) sum += thin.scale * dot(thin.a, thin.b, row, own);
      }
      set_value(call.out, row, col, call.write == Write::kAdd ? sum + value_at(call.out, row, col) : sum);
    }
  }
}

void multiply_in_panels(const MatmulCall& call) {
  Scratch scratch;
  // Nothing may depend on what an earlier call left.
  const int64_t bytes = thread_count() * kBf16ThreadBytes;
  std::fill_n(scratch.get<std::byte>(bytes), bytes, std::byte{0xff});
  multiply_in_bf16_panels(std::span(&call, 1), scratch);
}

// The bytes that `multiply` leaves in the result and around it. It works on a copy.
std::vector<std::byte> result_of(MatmulCall call, void (*multiply)(const MatmulCall&)) {
  const int64_t row_bytes = call.out.stride * bytes_of(call.out.type);
  std::vector<std::byte> bytes(call.out.data - row_bytes, call.out.data + call.out.rows * row_bytes);
  call.out.data = bytes.data() + row_bytes;
  multiply(call);
  return bytes;
}

void expect_exact(const MatmulCall& call) {
  const std::vector<std::byte> wanted = result_of(call, multiply_plainly);
  for_each_target([&](Kernels&) {
    EXPECT_TRUE(result_of(call, multiply_in_panels) == wanted)
        << call.out.rows << " x " << call.out.cols << " x " << call.a.cols() << " in " << name_of(call.out.type)
        << ", transposed " << call.a.transposed << call.b.transposed;
  });
}

// Rows, columns and depth: each kind of tile and edge, and then several bands, blocks and parts of the depth.
constexpr std::array<std::array<int64_t, 3>, 9> kPairShapes = {{{1, 1, 1},
                                                                {4, 16, 8},
                                                                {7, 33, 31},
                                                                {24, 64, 64},
                                                                {21, 50, 67},
                                                                {205, 17, 10},
                                                                {1070, 3, 5},
                                                                {3, 650, 6},
                                                                {26, 9, 1539}}};

TEST(Bf16Panels, AreExactInEveryOrientationAndRoundOnce) {
  for (const auto [m, n, k] : kPairShapes) {
    for (int form = 0; form < 4; ++form) {
      Operands made;
      const Operand a = made.factor(m, k, form / 2 == 1);
      const Operand b = made.factor(k, n, form % 2 == 1);
      expect_exact({a, b, made.matrix(m, n), form < 2 ? Write::kOverwrite : Write::kAdd, 0.5F});
      expect_exact({a, b, made.matrix(m, n, DType::kF32), form < 2 ? Write::kAdd : Write::kOverwrite, 2});
    }
  }
}

TEST(Bf16Panels, MakeAdditionsBeforeTheyRound) {
  constexpr int64_t kOwnRows = 14;
  for (const auto [n, k] : {std::array<int64_t, 2>{700, 9}, {100, 790}}) {
    for (const bool forward : {false, true}) {
      Operands made;
      const std::array additions = {ThinMatmul{made.matrix(kOwnRows, 64), made.factor(64, n, forward), 0, 2},
                                    ThinMatmul{made.matrix(kOwnRows, 3), made.factor(3, 21, forward), 32, 0.5F},
                                    ThinMatmul{made.matrix(kOwnRows, 119), made.factor(119, n - 64, forward), 64}};
      ASSERT_TRUE(can_fuse_in_bf16(additions));
      expect_exact({made.matrix(kOwnRows, k), made.factor(k, n, forward), made.matrix(kOwnRows, n),
                    forward ? Write::kOverwrite : Write::kAdd, 1, additions});
    }
  }
}

TEST(Bf16Panels, RefuseAdditionsThatAreTooDeepOrOutOfLineOrOfAnotherType) {
  Operands made;
  for (const ThinMatmul& thin :
       {ThinMatmul{made.matrix(1, 193), made.matrix(193, 1)}, ThinMatmul{made.matrix(1, 1), made.matrix(1, 1), 16},
        ThinMatmul{made.matrix(1, 1), made.matrix(1, 1, DType::kF32)}}) {
    EXPECT_FALSE(can_fuse_in_bf16(std::span(&thin, 1)));
  }
}

TEST(Bf16Panels, ARowOfAWeightsMatmulDependsOnNeitherThreadsNorOtherRows) {
  constexpr int64_t kOwnRows = 40;
  constexpr int64_t kCols = 70;
  Operands made(/*integers=*/false);
  const Matrix in = made.matrix(kOwnRows, 800);
  const Matrix low_rank = made.matrix(kOwnRows, 8);
  const Operand weight = made.factor(in.cols, kCols, /*transposed=*/true);
  const Operand second_factor = made.factor(8, 30, /*transposed=*/true);
  for_each_target([&](Kernels& kernels) {
    if (bf16_goes_to_onednn()) return;
    const auto last_rows = [&](int64_t rows) {
      std::vector<float> out(rows * kCols);
      const std::array additions = {ThinMatmul{low_rank.row_range(kOwnRows - rows, rows), second_factor, 32, 0.3F}};
      kernels.multiply_by_weight({in.row_range(kOwnRows - rows, rows), weight, host_matrix(std::span(out), rows),
                                  Write::kOverwrite, /*int8=*/false, additions});
      return out;
    };
    const std::vector<float> all = last_rows(kOwnRows);
    for (const auto& [threads, rows] : {std::pair{1, 1}, {1, 40}, {3, 17}, {6, 40}}) {
      set_threads(threads);
      const std::vector<float> some = last_rows(rows);
      EXPECT_TRUE(std::equal(some.rbegin(), some.rend(), all.rbegin())) << rows << " rows, " << threads << " threads";
    }
    set_threads(2);
  });
}

TEST(Bf16Panels, WeightsThatArePackedAheadStackAndGiveTheSameBits) {
  for (const auto [m, n, k] : {std::array<int64_t, 3>{13, 64, 8}, {5, 384, 40}, {14, 96, 1544}}) {
    Operands made(/*integers=*/false);
    const Matrix weight = made.matrix(n, k);
    const std::array additions = {ThinMatmul{made.matrix(m, 4), made.matrix(4, n - 32), 32, 2}};
    const MatmulCall call{made.matrix(m, k), transposed(weight), made.matrix(m, n, DType::kF32), Write::kAdd, 1,
                          additions};
    for_each_target([&](Kernels& kernels) {
      Arena arena(kernels);
      MatmulCall ahead = call;
      ahead.panels = arena.matrix(n, k / 2, DType::kI32);
      pack_bf16_weight(weight.top(32), ahead.panels.top(32));
      pack_bf16_weight(weight.row_range(32, n - 32), ahead.panels.row_range(32, n - 32));
      ahead.b = transposed(made.matrix(n, k));
      EXPECT_TRUE(result_of(ahead, multiply_in_panels) == result_of(call, multiply_in_panels)) << n << " x " << k;
    });
  }
}

// AMX's instructions as Intel's manual describes them, with the checks that would otherwise be faults.
class ModelledAmx {
 public:
  void configure(const amx::Shapes& shapes) {
    for (size_t tile = 0; tile < tiles_.size(); ++tile) {
      const int64_t rows = shapes.rows[tile];
      const int64_t words = shapes.row_bytes[tile] / 4;
      ASSERT_TRUE(rows >= 1 && rows <= 16 && words >= 1 && words <= 16);
      tiles_[tile] = {
          reinterpret_cast<std::byte*>(memory_[tile].data()), DType::kF32, Place::kHost, rows, words, words};
    }
  }
  void release() { tiles_ = {}; }

  template <int kTile>
  void zero() {
    memory_[kTile] = {};
  }

  template <int kTile>
  void load(const float* from, int64_t stride) {
    const Matrix& tile = tiles_[kTile];
    for (int64_t row = 0; row < tile.rows; ++row) std::memcpy(tile.row<float>(row), from + row * stride, tile.cols * 4);
  }

  template <int kTile>
  void store(float* to, int64_t stride) {
    const Matrix& tile = tiles_[kTile];
    for (int64_t row = 0; row < tile.rows; ++row) std::copy_n(tile.row<float>(row), tile.cols, to + row * stride);
  }

  template <int kSums, int kLeft, int kRight>
  void add_product() {
    const Matrix& sums = tiles_[kSums];
    const Matrix& left = tiles_[kLeft];
    const Matrix& right = tiles_[kRight];
    ASSERT_TRUE(sums.rows == left.rows && left.cols == right.rows && right.cols == sums.cols);
    multiply_words({left.row<float>(0), left.stride, right.row<float>(0), right.stride, sums.row<float>(0), sums.stride,
                    sums.rows, sums.cols, left.cols, Write::kAdd});
  }

  static void multiply_words(const TileMatmul& call) {
    const auto half = [](const float* word, int64_t which) {
      hwy::bfloat16_t pair[2];
      hwy::CopyBytes<4>(word, pair);
      return hwy::F32FromBF16(pair[which]);
    };
    for (int64_t row = 0; row < call.rows; ++row) {
      for (int64_t col = 0; col < call.cols; ++col) {
        float& sum = call.out[row * call.out_stride + col];
        if (call.write == Write::kOverwrite) sum = 0;
        for (int64_t k = 0; k < 2 * call.steps; ++k) {
          sum += half(call.left + row * call.left_stride + k / 2, k % 2) *
                 half(call.right + k / 2 * call.right_stride + col, k % 2);
        }
      }
    }
  }

 private:
  std::array<std::array<float, 256>, 8> memory_{};
  std::array<Matrix, 8> tiles_;
};

TEST(AmxSchedule, IsExactForEveryRemainderOnAModelAndOnTheUnit) {
  constexpr int64_t kStride = 100;
  std::vector<float> words(kStride * 2 * 64);
  for (size_t i = 0; i < words.size(); ++i) {
    const std::array pair = {hwy::BF16FromF32(static_cast<float>(i % 7) - 3),
                             hwy::BF16FromF32(static_cast<float>(i % 11))};
    hwy::CopyBytes<4>(pair.data(), &words[i]);
  }
  for (const auto [rows, cols, steps] :
       {std::array<int64_t, 3>{4, 16, 2}, {64, 64, 32}, {20, 96, 40}, {44, 48, 14}, {16, 80, 18}}) {
    for (const Write write : {Write::kOverwrite, Write::kAdd}) {
      const auto result = [&](const auto& multiply) {
        std::vector<float> out(65 * (kStride + 1), 5);
        multiply(TileMatmul{words.data(), kStride - 1, words.data() + words.size() / 2, kStride, out.data(),
                            kStride + 1, rows, cols, steps, write});
        return out;
      };
      const std::vector<float> wanted = result(ModelledAmx::multiply_words);
      ModelledAmx model;
      EXPECT_TRUE(result([&](const TileMatmul& call) { amx::multiply(model, call); }) == wanted) << rows << " rows";
      EXPECT_TRUE(!has_amx() || result(multiply_on_amx) == wanted) << rows << " rows";
    }
  }
}

}  // namespace
}  // namespace shardtune::ops::tuned
