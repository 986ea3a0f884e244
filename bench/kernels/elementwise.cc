// Kernels that pass once over their operands.
#include "trial.h"

namespace shardtune::ops {
namespace {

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

void add_elementwise() {
  add_row_kernels();
  add_adapter_kernels();
  add_vector_kernels();
}

}  // namespace shardtune::ops
