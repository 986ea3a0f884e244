// A round of sampling under each placement of the weights, and in each form in which a round lends them.
#include <gtest/gtest.h>

#include <numeric>

#include "generate/generator.h"
#include "step/thread_ranks.h"
#include "step/tiny_model.h"
#include "support/support.h"

namespace shardtune::generate {
namespace {

using shard::Offload;
using shard::Strategy;
using testing::TinySettings;

constexpr int64_t kNewTokens = 6;

struct Rounds {
  std::vector<std::vector<Completion>> completions;  // Twice before any step, and then after each of two.
  std::vector<int64_t> fetched_bytes;                // In each of those, by rank 0.
  double worst_log_prob = 0;                         // Of a completion, against what training's pass gives it.
  testing::Tensors weights;
};

std::vector<Request> some_requests() {
  std::vector<Request> requests;
  // The longest prompt has too many rows for the kernels that read codes.
  for (const int64_t length : {1, 90, 4, 7})
    requests.push_back({testing::random_ids(length, length, 300), kNewTokens, requests.size()});
  return requests;
}

double worst_difference(testing::TinyModel& tiny, std::span<const Completion> completions) {
  double worst = 0;
  for (size_t i = 0; const Request& request : some_requests()) {
    const Completion& completion = completions[i++];
    Tokens ids = request.prompt;
    Tokens labels(ids.size(), -100);
    for (Tokens* tokens : {&ids, &labels})
      tokens->insert(tokens->end(), completion.tokens.begin(), completion.tokens.end());
    const std::vector<unit::Sample> samples = {{{ids, labels}}};
    const double sampled = std::reduce(completion.log_probs.begin(), completion.log_probs.end(), 0.0);
    worst = std::max(worst, std::abs(sampled - tiny.stepper.evaluate(samples).scores.front()));
  }
  return worst;
}

enum class Skips : uint8_t { kNothing, kSampling, kTraining };

Rounds sample_and_train(TinySettings settings, int ranks, Skips skips = Skips::kNothing) {
  const testing::ScratchFolder offload_dir;
  settings.store.offload_dir = offload_dir.path();
  const Tokens text = testing::random_ids(5, 20, 300);
  Rounds result;
  testing::on_thread_ranks(ranks, [&](comm::Group& group) {
    ops::run_kernels_on_this_thread_only();
    testing::TinyModel tiny(settings, group);
    Generator generator(tiny.architecture.config, tiny.decoder, *tiny.kernels, {3, 200});
    const shard::Traffic& traffic = tiny.store.traffic();
    const auto fetched = [&] { return traffic.gather_bytes + traffic.disk_read_bytes + traffic.host_bytes; };
    Rounds own;
    for (const int64_t step : {0, 0, 1, 2}) {
      if (step > 0 && skips == Skips::kTraining) break;
      if (step > 0) {
        const std::vector<unit::Sample> batch(2, {{text, text}});
        tiny.stepper.commit(tiny.stepper.compute(batch), {}, step, 3e-2);
      }
      if (skips == Skips::kSampling) continue;
      const int64_t before = fetched();
      own.completions.push_back(generator.complete(some_requests(), {}, {.temperature = 1}, group));
      own.fetched_bytes.push_back(fetched() - before);
      if (step == 2) own.worst_log_prob = worst_difference(tiny, own.completions.back());
    }
    own.weights = testing::trained_weights(tiny.store, *tiny.kernels, group);
    if (group.rank() == 0) result = own;
  });
  return result;
}

std::vector<Tokens> tokens_of(const Rounds& rounds) {
  std::vector<Tokens> all;
  for (const std::vector<Completion>& round : rounds.completions) {
    for (const Completion& completion : round) all.push_back(completion.tokens);
  }
  return all;
}

TinySettings placed(TinySettings settings, Strategy strategy, Offload offload, bool holds) {
  settings.store.strategy = strategy;
  settings.store.offload = offload;
  settings.store.holds_round = holds;
  return settings;
}

TEST(HeldRounds, GiveTheTokensOfOneRankAndLeaveTrainingAsItWas) {
  for (const bool lora : {false, true}) {
    const Rounds alone = sample_and_train({.lora = lora}, 1);
    ASSERT_NE(alone.completions[1], alone.completions[2]) << "a step must show in the next round";
    for (const Strategy strategy : {Strategy::kOptim, Strategy::kOptimGradsParams}) {
      for (const Offload offload : {Offload::kNone, Offload::kCpu, Offload::kDisk}) {
        SCOPED_TRACE(fmt::format("lora {}, strategy {}, offload {}", lora, int(strategy), int(offload)));
        const Rounds held = sample_and_train(placed({.lora = lora}, strategy, offload, true), 2);
        const TinySettings streaming = placed({.lora = lora}, strategy, offload, false);
        EXPECT_EQ(tokens_of(held), tokens_of(alone));
        EXPECT_EQ(held.completions, sample_and_train(streaming, 2).completions);
        EXPECT_EQ(held.weights, sample_and_train(streaming, 2, Skips::kSampling).weights);
      }
    }
  }
}

TEST(HeldRounds, RoundWeightsIntoTheGradientsAndLeaveTrainingAsItWas) {
  TinySettings settings;
  settings.store.compute = ops::DType::kBF16;
  const Rounds with_copy = sample_and_train(settings, 1);
  settings.store.rounds_on_use = true;
  const Rounds without = sample_and_train(settings, 1);
  EXPECT_EQ(without.completions, with_copy.completions);
  EXPECT_EQ(without.weights, with_copy.weights);
}

// The panels that a round lends, in bytes, and a completion whose prompt has enough rows to be multiplied by them.
std::pair<int64_t, std::vector<Completion>> sample_with_panels(const TinySettings& settings, int ranks) {
  std::pair<int64_t, std::vector<Completion>> result;
  testing::on_thread_ranks(ranks, [&](comm::Group& group) {
    ops::run_kernels_on_this_thread_only();
    testing::TinyModel tiny(settings, group);
    Generator generator(tiny.architecture.config, tiny.decoder, *tiny.kernels, {1, 200});
    const std::vector<Request> requests = {{testing::random_ids(1, 150, 300), kNewTokens, 0}};
    const std::vector<Completion> completions = generator.complete(requests, {}, {.temperature = 1}, group);
    int64_t bytes = 0;
    tiny.store.begin_round();
    for (int unit = 0; unit < std::ssize(tiny.architecture.units); ++unit) {
      const unit::Visit visit{unit};
      tiny.store.begin_pass(std::span(&visit, 1));
      for (const unit::ParameterView& lent : tiny.store.acquire(unit).parameters) bytes += 4 * lent.panels.size();
      tiny.store.release();
      tiny.store.end_pass();
    }
    tiny.store.end_round();
    if (group.rank() == 0) result = {bytes, completions};
  });
  return result;
}

TEST(HeldRounds, PackFrozenBf16WeightsWithoutChangingABit) {
  // Keys and values do not fill their panels, so the queries' go unused. Nor does the vocabulary's second block.
  TinySettings settings{.lora = true,
                        .config = {{"hidden_size", 64},
                                   {"intermediate_size", 96},
                                   {"num_hidden_layers", 2},
                                   {"num_attention_heads", 4},
                                   {"num_key_value_heads", 1},
                                   {"head_dim", 16}},
                        .batching = {200}};
  settings.store.compute = ops::DType::kBF16;
  const auto [none, plain] = sample_with_panels(settings, 1);
  EXPECT_EQ(none, 0);
  settings.store.keeps_packed = true;
  constexpr int64_t kBytes = int64_t{2} * 64 * (2 * (2 * 64 + 3 * 96) + 256);
  EXPECT_EQ(sample_with_panels(settings, 1), std::pair(kBytes, plain));
  EXPECT_EQ(sample_with_panels(placed(settings, Strategy::kOptimGradsParams, Offload::kCpu, true), 2),
            std::pair(kBytes, plain));
  settings.nf4 = true;
  EXPECT_EQ(sample_with_panels(settings, 1).first, 2 * 64 * 256) << "the head alone";
}

TEST(HeldRounds, GatherEachWeightOnceAndAgainOnlyWhenItHasChanged) {
  for (const bool lora : {false, true}) {
    const TinySettings settings = placed({.lora = lora}, Strategy::kOptimGradsParams, Offload::kNone, true);
    int64_t all = 0;
    int64_t trained = 0;
    for (const unit::Unit& unit : testing::TinyModel::describe(settings).units) {
      for (const shard::FlatLayout& layout : shard::lay_out(unit, settings.store, 2)) {
        all += layout.shard_elements * bytes_of(layout.type);
        trained += layout.trained ? layout.shard_elements * bytes_of(layout.type) : 0;
      }
    }
    EXPECT_EQ(sample_and_train(settings, 2).fetched_bytes, (std::vector<int64_t>{all, 0, trained, trained}));
    const Rounds streamed = sample_and_train(placed(settings, Strategy::kOptimGradsParams, Offload::kNone, false), 2);
    EXPECT_GE(streamed.fetched_bytes[1], kNewTokens * all);
  }
}

struct LentForm {
  const char* family;
  int64_t hidden;  // With 64, each matrix is whole blocks, and its rows whole groups.
  bool nf4;
  bool int8;
  bool dora;
};

class LentForms : public ::testing::TestWithParam<LentForm> {};

TEST_P(LentForms, SampleFromTheWeightsThatTrain) {
  const auto [family, hidden, nf4, int8, dora] = GetParam();
  TinySettings settings{.lora = true,
                        .config = {{"model_type", family},
                                   {"hidden_size", hidden},
                                   {"intermediate_size", 2 * hidden},
                                   {"num_key_value_heads", 1},
                                   {"num_local_experts", 4},
                                   {"n_embd", hidden},
                                   {"n_head", 4},
                                   {"n_layer", 2}},
                        .dora = dora,
                        .nf4 = nf4,
                        .int8 = int8};
  settings.store.keeps_packed = int8;
  const Rounds alone = sample_and_train(settings, 1);
  // In int8 an activation near a tie may round either way. A streamed round, below, makes training's very matmuls.
  if (!int8) {
    EXPECT_LT(alone.worst_log_prob, 1e-4 * kNewTokens);
  }
  EXPECT_EQ(alone.weights, sample_and_train(settings, 1, Skips::kSampling).weights);

  for (const bool holds : {false, true}) {
    TinySettings offloaded = placed(settings, Strategy::kNoShard, Offload::kDisk, holds);
    EXPECT_EQ(sample_and_train(offloaded, 1).completions, alone.completions);
    offloaded.store.experts_on_demand = true;
    EXPECT_EQ(sample_and_train(offloaded, 1, Skips::kTraining).completions.back(), alone.completions.front());
  }

  const Rounds held = sample_and_train(placed(settings, Strategy::kOptimGradsParams, Offload::kNone, true), 2);
  TinySettings sharded = placed(settings, Strategy::kOptimGradsParams, Offload::kNone, false);
  EXPECT_EQ(sample_and_train(sharded, 2).completions, held.completions);
  sharded.store.reshard_after_forward = false;
  EXPECT_EQ(sample_and_train(sharded, 2).completions, held.completions);
}

INSTANTIATE_TEST_SUITE_P(
    Families, LentForms,
    ::testing::Values(LentForm{"llama", 64, true, false, false}, LentForm{"llama", 64, true, false, true},
                      LentForm{"llama", 24, true, false, false}, LentForm{"llama", 64, false, true, false},
                      LentForm{"llama", 64, true, true, true}, LentForm{"gpt2", 64, true, false, false},
                      LentForm{"gpt2", 24, false, true, false}, LentForm{"mixtral", 64, true, false, false},
                      LentForm{"mixtral", 24, false, true, false}));

}  // namespace
}  // namespace shardtune::generate
