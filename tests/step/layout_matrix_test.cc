// Every layout gives the result of the plain run on one rank.
#include <fmt/format.h>

#include "step/thread_ranks.h"
#include "step/tiny_model.h"
#include "support/support.h"

namespace shardtune::testing {
namespace {

using shard::Offload;
using shard::Strategy;

struct Trained {
  std::vector<step::Totals> steps;
  Tensors start;
  Tensors end;
};

// Three clipped steps. The second has one sample, which leaves all ranks but one without any.
Trained train(TinySettings settings, int ranks) {
  const ScratchFolder offload_dir;
  settings.store.offload_dir = offload_dir.path();
  // ATen has nothing to compile for a new shape, which makes hundreds of tiny runs much quicker.
  settings.portable = true;
  std::array<std::vector<int32_t>, 19> texts;
  for (size_t i = 0; i < texts.size(); ++i) {
    texts[i] = random_ids(i, 3 + RandomStream(i).bits(99) % 20, settings.vocabulary);
  }

  Trained result;
  on_thread_ranks(ranks, [&](comm::Group& group) {
    ops::run_kernels_on_this_thread_only();
    TinyModel tiny(settings, group);
    Trained run{.start = trained_weights(tiny.store)};
    for (size_t next = 0; const int count : {9, 1, 9}) {
      std::vector<unit::Sample> samples;
      for (int i = 0; i < count; ++i, ++next) samples.push_back({{texts[next], texts[next]}});
      run.steps.push_back(tiny.stepper.compute(samples));
      tiny.stepper.commit(run.steps.back(), {.weight_decay = 0.1, .clip = 0.01}, std::ssize(run.steps), 1e-3);
    }
    run.end = trained_weights(tiny.store);
    if (group.rank() == 0) result = run;
  });
  return result;
}

::testing::AssertionResult equals(const Trained& run, const Trained& reference) {
  for (size_t i = 0; i < reference.steps.size(); ++i) {
    for (const auto metric : {&step::Totals::loss, &step::Totals::grad_norm}) {
      if (std::abs(run.steps[i].*metric - reference.steps[i].*metric) <= 1e-4 * reference.steps[i].*metric) continue;
      return ::testing::AssertionFailure()
             << "step " << i + 1 << ": " << run.steps[i].*metric << ", not " << reference.steps[i].*metric;
    }
  }
  const double error = distance(reference.end, run.end) / distance(reference.end, reference.start);
  return error <= 1e-3 ? ::testing::AssertionSuccess()
                       : ::testing::AssertionFailure() << "the weights are off by " << error;
}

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
    auto choose = [&, draws = uint64_t{0}](int count) mutable {
      return static_cast<int>(random.bits(draws++) % count);
    };
    TinySettings settings = plain_;
    settings.recompute = choose(2) == 0;
    settings.batching = {1 + choose(30), 1 + choose(3)};
    settings.kept_ids = int64_t{256} * choose(3);
    shard::StoreOptions& store = settings.store;
    store.strategy = static_cast<Strategy>(choose(4));
    store.offload = static_cast<Offload>(choose(3));
    store.replicas = 1 + choose(3);
    store.keep_whole = {std::to_string(choose(1000))};
    store.bucket_elements = 1 + choose(5000);
    store.average_in_collective = choose(2) == 0;
    store.reshard_after_forward = choose(2) == 0;
    store.overlap = choose(2) == 0;
    store.fuse_grad_accumulation = choose(2) == 0;
    EXPECT_TRUE(equals(train(settings, store.replicas * (1 + choose(2))), reference_)) << "trial " << trial;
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
