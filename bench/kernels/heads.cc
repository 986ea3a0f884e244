// Kernels over a tile of logits.
#include "ops/divergence.h"
#include "trial.h"

namespace shardtune::ops {
namespace {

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

}  // namespace

void add_heads() {
  add_head_kernels();
  add_divergence_kernels();
}

}  // namespace shardtune::ops
