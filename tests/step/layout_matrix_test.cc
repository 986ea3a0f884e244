// Every layout gives the result of the plain run on one rank.
#include <fmt/format.h>

#include "step/tiny_run.h"

namespace shardtune::testing {
namespace {

using shard::Offload;
using shard::Strategy;

class LayoutMatrix : public ::testing::TestWithParam<std::tuple<bool, bool>> {
 protected:
  TinySettings plain_{.tied = std::get<0>(GetParam()), .lora = std::get<1>(GetParam()), .batching = {1000}};
  Trained reference_ = train(plain_, 1);
};

TEST_P(LayoutMatrix, MatchesTheRunOnOneRank) {
  ASSERT_GT(reference_.steps[0].grad_norm, 0.01);
  for (const Strategy strategy :
       {Strategy::kNoShard, Strategy::kOptim, Strategy::kOptimGrads, Strategy::kOptimGradsParams}) {
    for (const Offload offload : {Offload::kNone, Offload::kCpu, Offload::kDisk}) {
      for (const auto [ranks, replicas] : {std::pair{1, 1}, {2, 1}, {3, 1}, {4, 2}}) {
        // At 1, each sample is a micro-batch.
        for (const int64_t tokens : {1000, 1}) {
          TinySettings settings = plain_;
          settings.batching = {tokens};
          settings.store.strategy = strategy;
          settings.store.offload = offload;
          settings.store.replicas = replicas;
          // The layers then mix whole and sharded tensors. The final norm stays sharded, with nothing for most ranks.
          settings.store.keep_whole = {"layernorm", "v_proj"};
          EXPECT_TRUE(equals(train(settings, ranks), reference_)) << fmt::format(
              "strategy {}, offload {}, {} ranks, {} tokens", int(strategy), int(offload), ranks, tokens);
        }
      }
    }
  }
}

TEST_P(LayoutMatrix, MatchesItWithTheLosslessControlsInAnyCombination) {
  for (uint64_t trial = 0; trial < 24; ++trial) {
    const RandomStream random = RandomStream(trial).at(plain_.tied).at(plain_.lora);
    const TinySettings settings = with_random_controls(plain_, random);
    EXPECT_TRUE(equals(train(settings, settings.store.replicas * (1 + trial % 2)), reference_)) << "trial " << trial;
  }
}

TEST_P(LayoutMatrix, MatchesItWithExpertsAndARecurrence) {
  plain_.config = {{"model_type", "qwen3_next"},
                   {"full_attention_interval", 2},
                   {"head_dim", 8},
                   {"linear_num_key_heads", 1},
                   {"linear_num_value_heads", 2},
                   {"linear_key_head_dim", 6},
                   {"linear_value_head_dim", 5},
                   {"num_experts", 5},
                   {"num_experts_per_tok", 2},
                   {"moe_intermediate_size", 7},
                   {"shared_expert_intermediate_size", 9}};
  reference_ = train(plain_, 1);
  for (uint64_t trial = 0; trial < 4; ++trial) {
    const RandomStream random = RandomStream(trial).at(plain_.tied).at(plain_.lora);
    const TinySettings settings = with_random_controls(plain_, random);
    EXPECT_TRUE(equals(train(settings, settings.store.replicas * (1 + trial % 2)), reference_)) << "trial " << trial;
  }
}

TEST_P(LayoutMatrix, MatchesItWithSharedPrefixes) {
  plain_.opens_alike = true;
  reference_ = train(plain_, 1);
  for (uint64_t trial = 0; trial < 8; ++trial) {
    const RandomStream random = RandomStream(trial).at(plain_.tied).at(plain_.lora);
    TinySettings settings = with_random_controls(plain_, random);
    settings.batching.micro_batch_tokens += 50;
    settings.sharing = {.least_rows = trial % 4 < 2 ? 1 : 4};
    const Trained run = train(settings, settings.store.replicas * (1 + trial % 2));
    EXPECT_GT(run.shared_tokens, 0) << "trial " << trial;
    EXPECT_TRUE(equals(run, reference_)) << "trial " << trial;
  }
}

TEST_P(LayoutMatrix, MatchesItWithMuon) {
  plain_.optimizer = optim::Optimizer::kMuon;
  const Trained with_muon = train(plain_, 1);
  ASSERT_FALSE(equals(with_muon, reference_));
  for (uint64_t trial = 0; trial < 12; ++trial) {
    const RandomStream random = RandomStream(trial).at(plain_.tied).at(plain_.lora);
    const TinySettings settings = with_random_controls(plain_, random);
    EXPECT_TRUE(equals(train(settings, settings.store.replicas * (1 + trial % 3)), with_muon)) << "trial " << trial;
  }
}

TEST_P(LayoutMatrix, FailsIfAGradientIsReducedTwice) {
  for (const auto [strategy, replicas] :
       {std::pair{Strategy::kNoShard, 1}, {Strategy::kOptim, 1}, {Strategy::kOptimGradsParams, 2}}) {
    TinySettings settings = plain_;
    settings.batching = {1};
    settings.store.strategy = strategy;
    settings.store.replicas = replicas;
    settings.reduce_every_pass = true;
    EXPECT_FALSE(equals(train(settings, 2 * replicas), reference_));
  }
}

INSTANTIATE_TEST_SUITE_P(TiedAndLora, LayoutMatrix, ::testing::Combine(::testing::Bool(), ::testing::Bool()));

}  // namespace
}  // namespace shardtune::testing
