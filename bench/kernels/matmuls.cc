// Matmuls with a weight, in training and in generation.
#include "ops/int8.h"
#include "trial.h"

namespace shardtune::ops {
namespace {

struct MatmulShape {
  const char* name;
  int64_t rows;
  int64_t cols;
  int64_t depth;
  bool a_transposed;
  bool b_transposed;
  bool frozen;  // `b` is then stored in bf16.
};

void time_matmul(Trial& t, const MatmulShape& p, bool int8) {
  const Operand a(p.a_transposed ? t.activations(p.depth, p.rows) : t.activations(p.rows, p.depth), p.a_transposed);
  const DType stored = p.frozen ? DType::kBF16 : t.type;
  const Operand b(p.b_transposed ? t.random(p.cols, p.depth, stored) : t.random(p.depth, p.cols, stored),
                  p.b_transposed);
  const Matrix out = p.a_transposed ? t.floats(p.rows, p.cols) : t.activations(p.rows, p.cols);
  t.time(
      [&] {
        p.frozen ? t.kernels.multiply_by_weight({a.matrix, b, out, Write::kOverwrite, int8})
                 : t.kernels.matmul(a, b, out);
      },
      2 * out.size() * p.depth);
}

void add_training_matmuls() {
  constexpr std::array kMatmuls = {
      MatmulShape{"square", 2048, 2048, 2048, false, true, false},
      MatmulShape{"square", 2048, 2048, 2048, false, true, true},
      MatmulShape{"forward", kTokens, 2 * kIntermediate, kHidden, false, true, true},
      MatmulShape{"input_gradient", kTokens, kHidden, 2 * kIntermediate, false, false, true},
      MatmulShape{"weight_gradient", 2 * kIntermediate, kHidden, kTokens, true, false, false},
      MatmulShape{"lora_a", kTokens, kRank, kIntermediate, false, true, false},
      MatmulShape{"lora_b", kTokens, kIntermediate, kRank, false, true, false},
      MatmulShape{"lora_a_gradient", kRank, kIntermediate, kTokens, true, false, false},
      MatmulShape{"lora_b_gradient", kIntermediate, kRank, kTokens, true, false, false},
  };
  for (const MatmulShape& p : kMatmuls) {
    const std::string name = std::string(p.frozen ? "multiply_by_weight/" : "matmul/") + p.name;
    add_in_each_type(name, [p](Trial& t) { time_matmul(t, p, /*int8=*/false); });
    if (p.frozen) add(name + "/int8", [p](Trial& t) { time_matmul(t, p, /*int8=*/true); });
  }
}

// The forms in which a round of sampling lends a weight, which here is as large as five layers.
void add_lent_matmuls() {
  constexpr int64_t kOutputs = 1 << 15;
  const auto int8_words = [](Trial& t) { return t.words(int8::kept_rows(kOutputs), int8::kept_words(kHidden)); };
  add("round_to_int8", [=](Trial& t) {
    const Matrix weight = t.random(kOutputs, kHidden, DType::kBF16);
    t.time([&, words = int8_words(t)] { t.kernels.round_to_int8(transposed(weight), words); });
  });
  for (const int64_t rows : {1, 16}) {
    add_in_each_type("multiply_by_codes/" + std::to_string(rows), [=](Trial& t) {
      const WeightMatmul call{t.activations(rows, kHidden), transposed(t.activations(kOutputs, kHidden)),
                              t.floats(rows, kOutputs)};
      const Matrix blocks = t.floats(kOutputs * kHidden / kBlockElements, kBlockElements);
      const CodedWeight weight{t.words(blocks.rows, block_words(Code::kNf4))};
      t.kernels.quantise(weight.code, blocks, weight.words);
      t.time([&] { t.kernels.multiply_by_codes(call, weight); }, 2 * call.out.size() * kHidden);
    });
    add("multiply_by_int8/" + std::to_string(rows), [=](Trial& t) {
      const WeightMatmul call{t.floats(rows, kHidden), transposed(t.random(kOutputs, kHidden, DType::kBF16)),
                              t.floats(rows, kOutputs), Write::kOverwrite, /*int8=*/true};
      const Matrix words = int8_words(t);
      t.kernels.round_to_int8(call.weight, words);
      t.time([&] { t.kernels.multiply_by_int8(call, words); }, 2 * call.out.size() * kHidden);
    });
  }
}

// The weight is as large as five layers, so it is read from memory.
void add_few_rows() {
  constexpr int64_t kOutputs = 1 << 15;
  for (const int64_t rows : {1, 4, 16, 64}) {
    add_in_each_type("multiply_by_weight/few_rows/" + std::to_string(rows), [=](Trial& t) {
      const WeightMatmul call{t.activations(rows, kHidden), transposed(t.random(kOutputs, kHidden, DType::kBF16)),
                              t.activations(rows, kOutputs)};
      t.time([&] { t.kernels.multiply_by_weight(call); }, 2 * call.out.size() * kHidden);
    });
  }
}

}  // namespace

void add_matmuls() {
  add_training_matmuls();
  add_lent_matmuls();
  add_few_rows();
}

}  // namespace shardtune::ops
