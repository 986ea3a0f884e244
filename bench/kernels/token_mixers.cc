// Attention, and recurrences of the shape of Qwen3.5-0.8B.
#include "trial.h"

namespace shardtune::ops {
namespace {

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

// The cache of the texts is read from memory.
void add_cached_attention() {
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

}  // namespace

void add_token_mixers() {
  add_attention();
  add_cached_attention();
  add_recurrences();
}

}  // namespace shardtune::ops
