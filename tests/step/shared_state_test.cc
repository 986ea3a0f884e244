// Activations and rounded weights in the gradients' memory change no bit of a run.
#include <fmt/format.h>
#include <gmock/gmock.h>

#include "step/tiny_run.h"

namespace shardtune::testing {
namespace {

// Large enough for some of what a pass saves to fit in the gradients, and too small for all.
TinySettings with_large_gradients(bool tied) {
  TinySettings settings{.vocabulary = 2000, .block_rows = 512, .tied = tied, .batching = {100, 3}};
  settings.config = {{"hidden_size", 120}, {"intermediate_size", 136}, {"num_hidden_layers", 4}};
  settings.store.compute = ops::DType::kBF16;
  return settings;
}

TinySettings with_savings(TinySettings settings) {
  settings.store.shares_gradients = settings.store.rounds_on_use = true;
  return settings;
}

void expect_same_bits_with_savings(const TinySettings& settings, int ranks) {
  const Trained plain = train(settings, ranks);
  const Trained lean = train(with_savings(settings), ranks);
  for (size_t i = 0; i < plain.steps.size(); ++i) {
    EXPECT_EQ(lean.steps[i].loss, plain.steps[i].loss);
    EXPECT_EQ(lean.steps[i].grad_norm, plain.steps[i].grad_norm);
  }
  EXPECT_TRUE(lean.end == plain.end);
}

TEST(SharedState, TakesLessMemory) {
  comm::Alone group;
  const TinyModel plain(with_large_gradients(true), group);
  const TinyModel lean(with_savings(with_large_gradients(true)), group);
  const auto saved = [&](ops::Purpose purpose) {
    return plain.arena.bytes(purpose, ops::Place::kDevice) - lean.arena.bytes(purpose, ops::Place::kDevice);
  };
  const int64_t weights = plain.store.owned_elements();
  EXPECT_GT(saved(ops::Purpose::kWeights) + saved(ops::Purpose::kOptimizer), weights);
  EXPECT_GT(saved(ops::Purpose::kActivations), 2 * weights);
  EXPECT_EQ(saved(ops::Purpose::kGradients), 0);
}

TEST(SharedState, GivesTheSameBitsInAnyLayout) {
  for (int trial = 0; trial < 8; ++trial) {
    SCOPED_TRACE(fmt::format("trial {}", trial));
    TinySettings settings = with_large_gradients(trial % 2 == 0);
    settings.recompute = trial % 3 == 1;
    settings.optimizer = trial == 3 ? optim::Optimizer::kMuon : optim::Optimizer::kAdamW;
    settings.store.strategy = static_cast<shard::Strategy>(trial % 4);
    settings.store.keep_whole = {"layernorm", "v_proj"};
    settings.store.fuse_grad_accumulation = trial % 5 != 2;
    expect_same_bits_with_savings(settings, 1 + trial / 4);
  }
}

TEST(SharedState, GivesTheSameBitsWithExpertsAndARecurrence) {
  TinySettings settings = with_large_gradients(false);
  settings.config.update({{"model_type", "qwen3_next"},
                          {"full_attention_interval", 2},
                          {"head_dim", 8},
                          {"linear_num_key_heads", 1},
                          {"linear_num_value_heads", 2},
                          {"linear_key_head_dim", 6},
                          {"linear_value_head_dim", 5},
                          {"num_experts", 5},
                          {"num_experts_per_tok", 2},
                          {"moe_intermediate_size", 70},
                          {"shared_expert_intermediate_size", 9}});
  expect_same_bits_with_savings(settings, 1);
}

TEST(SharedState, RefusesASecondPassInAStep) {
  comm::Alone group;
  TinySettings settings = with_savings({.batching = {20}});
  TinyModel tiny(settings, group);
  const std::vector<int32_t> ids = random_ids(0, 20, settings.vocabulary);
  EXPECT_THAT([&] { tiny.stepper.compute(std::vector<unit::Sample>(2, {{ids, ids}})); },
              ::testing::ThrowsMessage<std::exception>(::testing::HasSubstr("one pass to a step")));
}

}  // namespace
}  // namespace shardtune::testing
