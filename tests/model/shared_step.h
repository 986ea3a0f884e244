#pragma once

#include "generate/tiny_sampling.h"

namespace shardtune::testing {

// A family for each kind of mixer: windows, sinks, learned positions, latent attention, keys shared between layers,
// short convolutions, Gated DeltaNet and Mamba2.
inline constexpr std::array kFamiliesOfEachMixer = {"mistral",     "gpt_oss", "gpt2",         "deepseek_v3",
                                                    "gemma4_text", "lfm2",    "qwen3_5_text", "nemotron_h"};

struct OneStep {
  step::Totals totals;
  Tensors gradients;
  int64_t shared_tokens = 0;
};

// Of samples that each go on from some point of an earlier one.
inline OneStep step_on_alike_samples(TinySettings settings) {
  // So large that the weights' own rounding is lost in how far they move.
  constexpr float kRate = 1024;
  const optim::OptimizerOptions sgd{.name = optim::Optimizer::kSgd, .momentum = 0, .clip = 0};
  settings.store.optimizer_state = optim::optimizer_state(sgd);
  settings.batching = {100};
  std::vector<std::vector<int32_t>> texts = {random_ids(0, 40, settings.vocabulary)};
  for (const auto [earlier, common, own] : {std::array{0, 37, 9}, {1, 39, 3}, {0, 11, 7}, {0, 40, 5}, {3, 14, 0}}) {
    std::vector<int32_t> text = random_ids(texts.size(), own, settings.vocabulary);
    text.insert(text.begin(), texts[earlier].begin(), texts[earlier].begin() + common);
    texts.push_back(text);
  }
  std::vector<unit::Sample> samples;
  samples.reserve(texts.size());
  for (const std::vector<int32_t>& text : texts) samples.push_back({{text, text}});

  comm::Alone alone;
  TinyModel tiny(settings, alone);
  OneStep result{.gradients = trained_weights(tiny.store, *tiny.kernels)};
  result.totals = tiny.stepper.compute(samples);
  result.shared_tokens = tiny.stepper.shared_tokens().value_or(0);
  tiny.stepper.commit(result.totals, sgd, 1, kRate);
  for (const auto& [name, moved] : trained_weights(tiny.store, *tiny.kernels)) {
    std::vector<float>& values = result.gradients.at(name);
    for (size_t i = 0; i < moved.size(); ++i) values[i] = (values[i] - moved[i]) / kRate;
  }
  return result;
}

// `want` is a step without sharing. A gradient that is 0 but for rounding, as a key's bias has, is held to the whole.
inline void expect_same_step_as_a_tree(TinySettings settings, const OneStep& want) {
  settings.sharing = {.least_rows = 1};
  const OneStep got = step_on_alike_samples(settings);
  EXPECT_EQ(want.shared_tokens, 0);
  EXPECT_GT(got.shared_tokens, 100);
  EXPECT_NEAR(got.totals.loss, want.totals.loss, 1e-5 * want.totals.loss);
  for (const auto& [name, values] : want.gradients) {
    const Tensors own = {{name, values}};
    const double size = distance(own, {{name, std::vector<float>(values.size())}});
    EXPECT_LE(distance(own, got.gradients), 1e-4 * size + 1e-7 * want.totals.grad_norm) << name;
  }
}

}  // namespace shardtune::testing
