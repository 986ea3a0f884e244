// Each kernel, at the sizes of a micro-batch of 2 x 512 tokens in the SmolLM2-135M shape. Experts have the shape of
// Granite 3.1 1B-A400M, and recurrences that of Qwen3.5-0.8B.
#include <benchmark/benchmark.h>

#include <functional>
#include <numeric>
#include <string>
#include <vector>

#include "kernel_trial.h"
#include "ops/divergence.h"
#include "ops/int8.h"

namespace shardtune::ops {
namespace {

constexpr int64_t kHidden = 576;
constexpr int64_t kIntermediate = 1536;
constexpr int64_t kHeadDim = 64;
constexpr int64_t kKeyWidth = 3 * kHeadDim;
constexpr int64_t kRank = 16;
constexpr int64_t kLayerWeights = 3'540'992;
constexpr std::array kSegments = {Segment{0, 512, 0, 512}, Segment{512, 512, 512, 512}};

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

void add_matmuls() {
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

Attention attention_call(Trial& t) {
  return {t.activations(kTokens, kHidden),
          t.activations(kTokens, kKeyWidth),
          t.activations(kTokens, kKeyWidth),
          t.activations(kTokens, kHidden),
          t.floats(kTokens, kHidden / kHeadDim),
          kSegments,
          kHeadDim,
          0.125F};
}

// The weight, which is as large as five layers, and the cache of the texts are read from memory.
void add_decoding() {
  constexpr int64_t kOutputs = 1 << 15;
  for (const int64_t rows : {1, 4, 16, 64}) {
    add_in_each_type("multiply_by_weight/few_rows/" + std::to_string(rows), [=](Trial& t) {
      const WeightMatmul call{t.activations(rows, kHidden), transposed(t.random(kOutputs, kHidden, DType::kBF16)),
                              t.activations(rows, kOutputs)};
      t.time([&] { t.kernels.multiply_by_weight(call); }, 2 * call.out.size() * kHidden);
    });
  }
  add_in_each_type("attention/cached", [](Trial& t) {
    constexpr int64_t kTexts = 64;
    constexpr int64_t kKeys = 512;
    std::vector<Segment> segments(kTexts);
    for (int64_t text = 0; text < kTexts; ++text) segments[text] = {text, 1, text * kKeys, kKeys};
    const Matrix cache = t.activations(kTexts * kKeys, 2 * kKeyWidth);
    const Attention call{t.activations(kTexts, kHidden),
                         cache.col_range(0, kKeyWidth),
                         cache.col_range(kKeyWidth, kKeyWidth),
                         t.activations(kTexts, kHidden),
                         t.floats(kTexts, kHidden / kHeadDim),
                         segments,
                         kHeadDim,
                         0.125F};
    t.time([&] { t.kernels.attention(call); }, 4 * kTexts * kKeys * kHidden);
  });
}

void add_attention() {
  // Of one matmul over the pairs that the mask leaves.
  constexpr int64_t kOperations = kTokens * (512 + 1) * kHidden;
  add_in_each_type("attention", [](Trial& t) {
    const Attention call = attention_call(t);
    t.time([&] { t.kernels.attention(call); }, 2 * kOperations);
  });
  add_in_each_type("attention_backward", [](Trial& t) {
    const Attention call = attention_call(t);
    const Attention grads = attention_call(t);
    t.kernels.attention(call);
    t.time([&] { t.kernels.attention_backward(call, {grads.out, grads.query, grads.key, grads.value}); },
           5 * kOperations);
  });
  add("attention_sinks", [](Trial& t) {
    // Repeating it would take any other output down to slow, subnormal numbers.
    const Attention call = attention_call(t);
    t.kernels.zero(call.out);
    t.time([&, sinks = t.floats(1, kHidden / kHeadDim)] { t.kernels.attention_sinks(call, sinks); });
  });
  add("attention_sinks_backward", [](Trial& t) {
    const std::array sinks = {t.floats(1, kHidden / kHeadDim), t.floats(1, kHidden / kHeadDim)};
    t.time([&, call = attention_call(t), grad = t.activations(kTokens, kHidden)] {
      t.kernels.attention_sinks_backward(call, sinks[0], grad, sinks[1]);
    });
  });
}

void add_gates() {
  const auto both = [](Trial& t) { return t.activations(kTokens, 2 * kIntermediate); };
  const auto gating = [=](Trial& t) { return Gating::of_halves(both(t), kIntermediate); };
  const auto one = [](Trial& t) { return t.activations(kTokens, kIntermediate); };
  add_in_each_type(
      "gate", [=](Trial& t) { t.time([&, in = gating(t), out = one(t)] { t.kernels.gate(in, out, Gate::kSilu); }); });
  add_in_each_type("gate_backward", [=](Trial& t) {
    t.time(
        [&, in = gating(t), grad = one(t), out = gating(t)] { t.kernels.gate_backward(in, grad, out, Gate::kSilu); });
  });
  constexpr ClampedGate kClamped{1.702F, 7};
  add_in_each_type("clamped_gate", [=](Trial& t) {
    t.time([&, in = both(t), out = one(t)] { t.kernels.clamped_gate(in, out, kClamped); });
  });
  add_in_each_type("clamped_gate_backward", [=](Trial& t) {
    t.time(
        [&, in = both(t), grad = one(t), out = both(t)] { t.kernels.clamped_gate_backward(in, grad, out, kClamped); });
  });
}

constexpr int64_t kExperts = 32;
constexpr int64_t kChosen = 8;
constexpr int64_t kExpertWidth = 1024;  // Both the hidden width, and that of the gate with its value.
constexpr int64_t kExpertRows = kTokens * kChosen;

// The experts' loads rise evenly, from nearly nothing to twice the mean.
std::vector<int64_t> expert_starts() {
  std::vector<int64_t> starts(kExperts + 1);
  for (int64_t i = 0; i <= kExperts; ++i) starts[i] = kExpertRows * i * i / (kExperts * kExperts);
  return starts;
}

// With an adapter's second factor.
void time_grouped_matmul(Trial& t, bool forward, bool int8) {
  const std::vector<int64_t> starts = expert_starts();
  const Matrix factors =
      forward ? t.activations(kExperts * kExpertWidth, kRank) : t.activations(kExperts * kRank, kExpertWidth);
  const GroupedMatmul call{.groups = {starts},
                           .in = t.activations(kExpertRows, kExpertWidth),
                           .weights = {t.random(kExperts * kExpertWidth, kExpertWidth, DType::kBF16), forward},
                           .out = t.activations(kExpertRows, kExpertWidth),
                           .int8 = int8,
                           .thin = t.activations(kExpertRows, kRank),
                           .thin_weights = {factors, forward}};
  t.time([&] { t.kernels.grouped_matmul(call); }, 2 * call.out.size() * (kExpertWidth + kRank));
}

Routing routing_call(Trial& t) {
  return {.logits = t.floats(kTokens, kExperts),
          .chosen = t.words(kTokens, kChosen),
          .weights = t.floats(kTokens, kChosen)};
}

void add_experts() {
  for (const bool forward : {true, false}) {
    const std::string name = forward ? "grouped_matmul/forward" : "grouped_matmul/input_gradient";
    add_in_each_type(name, [=](Trial& t) { time_grouped_matmul(t, forward, /*int8=*/false); });
    add(name + "/int8", [=](Trial& t) { time_grouped_matmul(t, forward, /*int8=*/true); });
  }
  for (const auto& [name, shape] : {std::pair{"lora_a", std::array{kRank, kExpertWidth}},
                                    {"lora_b", {kExpertWidth, kRank}},
                                    {"weight", {kExpertWidth, kExpertWidth}}}) {
    add_in_each_type(std::string("grouped_outer_product/") + name, [rows = shape[0], cols = shape[1]](Trial& t) {
      const std::vector<int64_t> starts = expert_starts();
      t.time([&, a = t.activations(kExpertRows, rows), b = t.activations(kExpertRows, cols),
              out = t.floats(kExperts * rows,
                             cols)] { t.kernels.grouped_outer_product({starts}, a, b, out, Write::kOverwrite, 1); },
             2 * kExpertRows * rows * cols);
    });
  }
  add("route", [](Trial& t) { t.time([&, call = routing_call(t)] { t.kernels.route(call); }); });
  add("route_backward", [](Trial& t) {
    const Routing call = routing_call(t);
    const RoutingGradients grads{.weights = t.floats(kTokens, kChosen), .logits = t.floats(kTokens, kExperts)};
    t.kernels.route(call);
    t.time([&] { t.kernels.route_backward(call, grads); });
  });
}

constexpr int64_t kScanHeads = 16;
constexpr int64_t kScanDim = 128;
constexpr int64_t kScanWidth = kScanHeads * kScanDim;

Convolution convolution_call(Trial& t) {
  return {.in = t.activations(kTokens, 3 * kScanWidth),
          .weight = t.floats(3 * kScanWidth, 4),
          .out = t.activations(kTokens, 3 * kScanWidth),
          .silu = true,
          .segments = kSegments};
}

Recurrence recurrence_call(Trial& t) {
  const std::vector<float> slow_decay(kScanHeads, -3);
  return {.query = t.activations(kTokens, kScanWidth),
          .key = t.activations(kTokens, kScanWidth),
          .value = t.activations(kTokens, kScanWidth),
          .rate = t.activations(kTokens, kScanHeads),
          .strength = t.activations(kTokens, kScanHeads),
          .log_decay = t.filled(host_matrix(std::span(slow_decay)), DType::kF32),
          .rate_bias = t.floats(1, kScanHeads),
          .out = t.activations(kTokens, kScanWidth),
          .key_dim = kScanDim,
          .segments = kSegments};
}

void add_recurrences() {
  add_in_each_type("convolution",
                   [](Trial& t) { t.time([&, call = convolution_call(t)] { t.kernels.convolution(call); }); });
  add_in_each_type("convolution_backward", [](Trial& t) {
    // It multiplies the output's gradient in place, which would take any other down to slow, subnormal numbers.
    const Convolution call = convolution_call(t);
    t.kernels.zero(call.out);
    t.time([&, grad_in = t.activations(kTokens, call.in.cols)] {
      t.kernels.convolution_backward(call, {call.out, grad_in});
    });
  });
  // Of one product of the state with a vector, for each token. Token by token, forward takes three.
  constexpr int64_t kOperations = 2 * kTokens * kScanWidth * kScanDim;
  add_in_each_type("recurrence", [](Trial& t) {
    t.time([&, call = recurrence_call(t)] { t.kernels.recurrence(call); }, 3 * kOperations);
  });
  add_in_each_type("recurrence_backward", [](Trial& t) {
    const Recurrence call = recurrence_call(t);
    const Recurrence grads = recurrence_call(t);
    t.time(
        [&] {
          t.kernels.recurrence_backward(call,
                                        {grads.out, grads.query, grads.key, grads.value, grads.rate, grads.strength});
        },
        6 * kOperations);
  });
}

void add_row_kernels() {
  add_in_each_type("rms_norm", [](Trial& t) {
    t.time([&, in = t.floats(kTokens, kHidden), weight = t.floats(1, kHidden), out = t.activations(kTokens, kHidden)] {
      t.kernels.rms_norm(in, weight, 1e-5F, out);
    });
  });
  add("rms_norm_backward", [](Trial& t) {
    const std::array rows = {t.floats(kTokens, kHidden), t.floats(kTokens, kHidden), t.floats(kTokens, kHidden)};
    const std::array weight = {t.floats(1, kHidden), t.floats(1, kHidden)};
    t.time([&] { t.kernels.rms_norm_backward(rows[0], weight[0], 1e-5F, rows[1], rows[2], weight[1]); });
  });
  add_in_each_type("layer_norm", [](Trial& t) {
    const std::array vectors = {t.floats(1, kHidden), t.floats(1, kHidden)};
    t.time([&, in = t.floats(kTokens, kHidden), out = t.activations(kTokens, kHidden)] {
      t.kernels.layer_norm(in, vectors[0], vectors[1], 1e-5F, out);
    });
  });
  add("layer_norm_backward", [](Trial& t) {
    const std::array rows = {t.floats(kTokens, kHidden), t.floats(kTokens, kHidden), t.floats(kTokens, kHidden)};
    const std::array vectors = {t.floats(1, kHidden), t.floats(1, kHidden), t.floats(1, kHidden)};
    t.time(
        [&] { t.kernels.layer_norm_backward(rows[0], vectors[0], 1e-5F, rows[1], rows[2], vectors[1], vectors[2]); });
  });
  add("transpose", [](Trial& t) {
    t.time([&, in = t.floats(kHidden, kIntermediate), out = t.floats(kIntermediate, kHidden)] {
      t.kernels.transpose(in, out);
    });
  });
  add_in_each_type("rope", [](Trial& t) {
    // A true rotation, so that repeating it neither overflows nor fades.
    std::vector<float> angles(kTokens * kHeadDim);
    for (size_t i = 0; i < angles.size(); ++i) angles[i] = i % kHeadDim < kHeadDim / 2 ? 0.6F : 0.8F;
    const Matrix rotation = t.filled(host_matrix(std::span(angles), kTokens), DType::kF32);
    t.time([&, heads = t.activations(kTokens, kHidden + kKeyWidth)] { t.kernels.rope(heads, rotation, false); });
  });
  add_in_each_type("copy_heads", [](Trial& t) {
    const HeadParts in{t.activations(kTokens, 2 * kHidden), 0, 2 * kHeadDim};
    const HeadParts out{t.activations(kTokens, kHidden), 0, kHeadDim};
    t.time([&] { t.kernels.copy_heads(in, out, kHidden / kHeadDim, kHeadDim); });
  });
  const auto heads_norm = [](Trial& t) {
    const auto room = [&] { return t.floats(kTokens, kHidden); };
    return HeadsNorm{t.activations(kTokens, kHidden), t.floats(1, kHeadDim), {}, 1e-6F, room(), room(), room()};
  };
  add_in_each_type("norm_heads", [=](Trial& t) { t.time([&, call = heads_norm(t)] { t.kernels.norm_heads(call); }); });
  add_in_each_type("norm_heads_backward", [=](Trial& t) {
    t.time([&, call = heads_norm(t), grad = t.floats(1, kHeadDim)] { t.kernels.norm_heads_backward(call, grad, {}); });
  });
  add_in_each_type("append_to_cache", [](Trial& t) {
    t.time([&, rows = t.activations(kTokens, 2 * kKeyWidth), cache = t.activations(kTokens, 2 * kKeyWidth)] {
      t.kernels.append_to_cache(rows, kSegments, cache);
    });
  });
  add_in_each_type("row_dots", [](Trial& t) {
    t.time([&, a = t.floats(kTokens, kHidden), b = t.activations(kTokens, kHidden), out = t.floats(kTokens, 1)] {
      t.kernels.row_dots(a, b, out);
    });
  });
  add_in_each_type("softmax_tile", [](Trial& t) {
    t.time([&, logits = t.floats(kTokens, 1024), targets = t.ids(), state = t.floats(kTokens, kSoftmaxStateSize),
            others = t.activations(kTokens, 1024)] { t.kernels.softmax_tile(logits, 0, targets, state, others, {}); });
  });
  add("scale_rows", [](Trial& t) {
    t.time([&, in = t.floats(kTokens, kHidden), scales = t.floats(kTokens, 1), out = t.floats(kTokens, kHidden)] {
      t.kernels.scale_rows(in, scales, out);
    });
  });
  add("gather_rows", [](Trial& t) {
    t.time([&, table = t.random(kTokens, kHidden, DType::kBF16), ids = t.ids(), out = t.floats(kTokens, kHidden)] {
      t.kernels.gather_rows(table, 0, ids, out);
    });
  });
  add("scatter_add_rows", [](Trial& t) {
    t.time([&, in = t.floats(kTokens, kHidden), ids = t.ids(), table = t.floats(kTokens, kHidden)] {
      t.kernels.scatter_add_rows(in, ids, 0, table);
    });
  });
}

void add_adapter_kernels() {
  add_in_each_type("dropout", [](Trial& t) {
    t.time([&, in = t.activations(kTokens, kHidden), keys = t.ids(), out = t.activations(kTokens, kHidden)] {
      t.kernels.dropout(in, {keys}, 0.1F, out, Write::kOverwrite);
    });
  });
  // For the queries, keys and values.
  const auto dropped = [](Trial& t) {
    static constexpr std::array<uint32_t, 3> kSites = {1, 2, 3};
    return DroppedMatmul{t.activations(kTokens, kHidden),
                         t.activations(3 * kRank, kHidden),
                         t.activations(kTokens, 3 * kRank),
                         t.ids(),
                         kSites,
                         0.1F,
                         t.activations(kTokens, kHidden)};
  };
  add_in_each_type("dropped_matmul",
                   [=](Trial& t) { t.time([&, call = dropped(t)] { t.kernels.dropped_matmul(call); }); });
  add_in_each_type("dropped_matmul_backward", [=](Trial& t) {
    t.time([&, call = dropped(t), grad_a = t.floats(3 * kRank, kHidden), grad_in = t.floats(kTokens, kHidden)] {
      t.kernels.dropped_matmul_backward(call, grad_a, Write::kOverwrite, grad_in);
    });
  });
  add("add_noise", [](Trial& t) {
    t.time([&, keys = t.ids(), scales = t.floats(kTokens, 1), out = t.floats(kTokens, kHidden)] {
      t.kernels.add_noise({keys}, scales, out);
    });
  });
  add("scale_columns", [](Trial& t) {
    t.time([&, in = t.floats(kTokens, kHidden), scales = t.floats(1, kHidden), out = t.floats(kTokens, kHidden)] {
      t.kernels.scale_columns(in, scales, out);
    });
  });
  add("row_norms", [](Trial& t) {
    t.time(
        [&, in = t.floats(kIntermediate, kHidden), out = t.floats(kIntermediate, 1)] { t.kernels.row_norms(in, out); });
  });
  add("column_dots", [](Trial& t) {
    t.time([&, a = t.floats(kTokens, kHidden), b = t.floats(kTokens, kHidden), out = t.floats(1, kHidden)] {
      t.kernels.column_dots(a, b, out, Write::kOverwrite);
    });
  });
  add("divide", [](Trial& t) {
    t.time([&, a = t.floats(1, kHidden), b = t.floats(1, kHidden), out = t.floats(1, kHidden)] {
      t.kernels.divide(a, b, out, Write::kOverwrite);
    });
  });
  for (const auto& [name, code] : {std::pair{"/nf4", Code::kNf4}, {"/signed8", Code::kSigned8}}) {
    for (const bool decodes : {false, true}) {
      add(std::string(decodes ? "dequantise" : "quantise") + name, [=](Trial& t) {
        const Matrix blocks = t.floats(kLayerWeights / kBlockElements, kBlockElements);
        const Matrix packed = t.words(blocks.rows, block_words(code));
        t.kernels.quantise(code, blocks, packed);
        t.time(
            [&] { decodes ? t.kernels.dequantise(code, packed, blocks) : t.kernels.quantise(code, blocks, packed); });
      });
    }
  }
  for (const auto& [name, code] : {std::pair{"dequantise/fp8", Code::kFp8}, {"dequantise/mxfp4", Code::kMxfp4}}) {
    add(name, [=](Trial& t) {
      const Matrix blocks = t.floats(kLayerWeights / kBlockElements, kBlockElements);
      // Each byte is a plain code or exponent, and each word a plain scale.
      const std::vector<int32_t> words(blocks.rows * block_words(code), 0x3c7a7b7c);
      const Matrix packed = t.filled(host_matrix(std::span(words), blocks.rows), DType::kI32);
      t.time([&] { t.kernels.dequantise(code, packed, blocks); });
    });
  }
}

void add_head_kernels() {
  add("soft_cap", [](Trial& t) { t.time([&, logits = t.floats(kTokens, 1024)] { t.kernels.soft_cap(logits, 30); }); });
  add("soft_cap_backward", [](Trial& t) {
    // Repeating it would take any other gradient down to slow, subnormal numbers.
    const Matrix grad = t.floats(kTokens, 1024);
    t.kernels.zero(grad);
    t.time([&, capped = t.floats(kTokens, 1024)] { t.kernels.soft_cap_backward(capped, 30, grad); });
  });
  add("softmax_log_probs", [](Trial& t) {
    t.time([&, state = t.floats(kTokens, kSoftmaxStateSize), out = t.floats(kTokens, 1)] {
      t.kernels.softmax_log_probs(state, out);
    });
  });
  for (const bool narrows : {false, true}) {
    add(narrows ? "sample_tokens/top-k and top-p" : "sample_tokens", [=](Trial& t) {
      const std::vector rows(16,
                             RowSampling{.is_greedy = false, .top_k = narrows ? 50 : 0, .top_p = narrows ? 0.9F : 1});
      t.time([&, logits = t.floats(16, 49152), out = t.floats(16, kSampledSize)] {
        t.kernels.sample_tokens(logits, rows, out);
      });
    });
  }
  add("softmax_scales", [](Trial& t) {
    const SoftmaxScales call{.state = t.floats(kTokens, kSoftmaxStateSize),
                             .weights = t.floats(kTokens, 1),
                             .of_others = t.floats(kTokens, 1),
                             .of_target = t.floats(kTokens, 1)};
    t.time([&] { t.kernels.softmax_scales(call); });
  });
}

void add_divergence_kernels() {
  // With its state filled in by a first sweep.
  const auto tile_for = [](Trial& t, float beta) {
    const DivergenceTile tile{.loss = {.beta = beta, .teacher_weight = 0.5F},
                              .student = t.floats(kTokens, 1024),
                              .teacher = t.floats(kTokens, 1024),
                              .labels = t.ids(),
                              .state = t.floats(kTokens, kDivergenceStateSize)};
    t.kernels.zero(tile.state);
    t.kernels.divergence_tile(tile, {.measures = false});
    return tile;
  };
  for (const auto& [name, beta] : {std::pair{"forward_kl", 0.0F}, {"mixture", 0.5F}, {"reverse_kl", 1.0F}}) {
    add_in_each_type(std::string("divergence_tile/") + name, [=](Trial& t) {
      const DivergenceTile tile = tile_for(t, beta);
      const DivergenceSweep sweep{.normalises = !tile.loss.has_mixture(),
                                  .terms = t.activations(kTokens, tile.loss.terms() * 1024),
                                  .running = t.floats(kTokens, tile.loss.terms() * kHidden)};
      t.time([&] { t.kernels.divergence_tile(tile, sweep); });
    });
  }
  add("divergence_result", [=](Trial& t) {
    const DivergenceTile tile = tile_for(t, 0);
    const DivergenceResult call{tile.loss, 0, tile.state, t.floats(kTokens, 1), t.floats(kTokens, 3)};
    t.time([&] { t.kernels.divergence_result(call); });
  });
  add_in_each_type("divergence_gradient", [=](Trial& t) {
    t.time([&, tile = tile_for(t, 0), scales = t.floats(kTokens, 3), out = t.activations(kTokens, 1024)] {
      t.kernels.divergence_gradient(tile, scales, out);
    });
  });
}

void add_vector_kernels() {
  const auto vector = [](Trial& t) { return t.floats(1, kLayerWeights); };
  add("zero", [=](Trial& t) { t.time([&, out = vector(t)] { t.kernels.zero(out); }); });
  add_in_each_type("copy", [=](Trial& t) {
    t.time([&, in = vector(t), out = t.activations(1, kLayerWeights)] { t.kernels.copy(in, out); });
  });
  add("sum", [=](Trial& t) {
    t.time(
        [&, in = std::array{vector(t), vector(t)}, out = vector(t)] { t.kernels.sum(in, 1, out, Write::kOverwrite); });
  });
  for (const bool decodes : {false, true}) {
    add(decodes ? "decode_fp8" : "encode_fp8", [=](Trial& t) {
      const Matrix blocks = t.random(kLayerWeights / kBlockElements, kBlockElements, DType::kBF16);
      const Matrix packed = t.words(blocks.rows, kFp8BlockWords);
      t.kernels.encode_fp8(blocks, packed);
      t.time([&] { decodes ? t.kernels.decode_fp8(packed, blocks) : t.kernels.encode_fp8(blocks, packed); });
    });
  }
  add("sum_squares", [=](Trial& t) {
    ExactSum sum;
    t.time([&, values = vector(t)] { t.kernels.sum_squares(values, sum); });
  });
  add("adamw", [=](Trial& t) {
    const AdamWTile tile{vector(t), vector(t), vector(t), vector(t)};
    t.kernels.zero(tile.mean_square);
    t.time([&] { t.kernels.adamw(tile, {1, 1, 0.1F, 0.999F, 0.001F, 1e-5F, 1, 1e-8F}); });
  });
  add("sgd", [=](Trial& t) {
    t.time([&, tile = SgdTile{vector(t), vector(t), vector(t)}] {
      t.kernels.sgd(tile, {.momentum = 0.9F, .rate = 1e-5F});
    });
  });
}

}  // namespace
}  // namespace shardtune::ops

int main(int argc, char** argv) {
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 2;
  shardtune::ops::add_matmuls();
  shardtune::ops::add_lent_matmuls();
  shardtune::ops::add_attention();
  shardtune::ops::add_decoding();
  shardtune::ops::add_gates();
  shardtune::ops::add_experts();
  shardtune::ops::add_recurrences();
  shardtune::ops::add_row_kernels();
  shardtune::ops::add_adapter_kernels();
  shardtune::ops::add_head_kernels();
  shardtune::ops::add_divergence_kernels();
  shardtune::ops::add_vector_kernels();
  benchmark::RunSpecifiedBenchmarks();
}
