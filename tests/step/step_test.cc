#include <gtest/gtest.h>

#include <set>

#include "step/thread_ranks.h"
#include "step/tiny_model.h"

namespace shardtune::step {
namespace {

using ops::DType;
using ops::Matrix;
using testing::floats;
using testing::Tensors;
using testing::TinyModel;
using testing::TinySettings;
using testing::trained_weights;

// A store of vectors of ones, whose gradients the test writes itself.
struct BareStore {
  BareStore(const std::vector<int64_t>& sizes, DType compute, comm::Group& group)
      : units(make_units(sizes)), store(units, {compute, optim::optimizer_state({})}, *kernels, arena, group) {
    store.load([](const unit::Parameter&, int64_t, const Matrix& values) { std::ranges::fill(floats(values), 1.0F); });
  }

  static std::vector<unit::Unit> make_units(const std::vector<int64_t>& sizes) {
    unit::Unit unit;
    for (const int64_t size : sizes) {
      unit.parameters.push_back(
          {.name = std::to_string(unit.parameters.size()), .shape = {size}, .rows = 1, .trained = true});
    }
    return {unit};
  }

  // Gives every element of parameter i the gradient values[i], and returns the first weight as the model sees it.
  float visit(const std::vector<float>& values) {
    const unit::Visit one{0, true, true};
    store.begin_step(1);
    store.expect_last_pass();
    store.begin_pass({&one, 1});
    const unit::UnitView& view = store.acquire(0);
    for (size_t i = 0; i < values.size(); ++i) std::ranges::fill(floats(view.parameters[i].grad), values[i]);
    float seen = 0;
    kernels->copy(view.parameters[0].weight.col_range(0, 1), ops::host_matrix(std::span(&seen, 1)));
    store.release();
    store.end_pass();
    return seen;
  }

  std::unique_ptr<ops::Kernels> kernels = ops::make_tuned_kernels();
  ops::Arena arena{*kernels};
  std::vector<unit::Unit> units;
  shard::ShardedStore store;
};

TEST(Pitfalls, ClippingAcrossShards) {
  // With three ranks, one shard is nothing but padding.
  for (const int ranks : {2, 3}) {
    testing::on_thread_ranks(ranks, [](comm::Group& group) {
      BareStore bare({1, 1}, DType::kF32, group);
      bare.visit(group.rank() == 0 ? std::vector{1.0F, 4.0F} : std::vector{group.rank() == 1 ? 2.0F : 0.0F, 0.0F});
      const double norm = bare.store.gradient_norm();
      EXPECT_EQ(norm, 5);

      // With beta1 at 0, the optimizer's mean is the gradient that it was given.
      optim::apply_optimizer({.beta1 = 0, .clip = 1}, 1, 1e-3, norm, *bare.kernels, bare.store);
      bare.store.update([&](const shard::OwnedTile& tile) {
        EXPECT_NEAR(floats(tile.state[1])[0], (std::array{0.6, 0.8, 0.0}[group.rank()]), 1e-6);
      });
    });
  }
}

TEST(Pitfalls, SmallUpdatesInBf16) {
  comm::Alone group;
  BareStore bare({1}, DType::kBF16, group);
  for (int step = 1; step <= 1000; ++step) {
    bare.visit({1});
    optim::apply_optimizer({.clip = 0}, step, 1e-5, 1, *bare.kernels, bare.store);
  }
  EXPECT_NEAR(trained_weights(bare.store, *bare.kernels)["0"][0], 0.99, 1e-4);
  EXPECT_EQ(bare.visit({0}), 0.98828125F);
}

TEST(ShardedStore, EachRankReadsOnlyItsOwnShard) {
  std::array<std::vector<int64_t>, 3> read;
  testing::on_thread_ranks(3, [&](comm::Group& group) {
    BareStore bare({3000}, DType::kF32, group);
    bare.store.load([&](const unit::Parameter&, int64_t first, const Matrix& values) {
      read[group.rank()].insert(read[group.rank()].end(), {first, values.cols});
    });
  });
  EXPECT_EQ(read, (std::array<std::vector<int64_t>, 3>{{{0, 1024}, {1024, 1024}, {2048, 952}}}));
}

TEST(Partition, GivesEverySampleOnceAndEveryRankEquallyManyPasses) {
  const RandomStream random(1);
  for (uint64_t trial = 0; trial < 300; ++trial) {
    const RandomStream draw = random.at(trial);
    std::vector<int64_t> lengths(1 + draw.bits(0) % 40);
    for (size_t i = 0; i < lengths.size(); ++i) lengths[i] = 1 + draw.at(1).bits(i) % 200;
    const int ranks = 1 + static_cast<int>(draw.bits(2) % 5);
    const int64_t tokens = 1 + draw.bits(3) % 600;

    const int64_t per_pass = 1 + draw.bits(4) % 3;

    const std::vector<std::vector<Pass>> by_rank = partition(Forest(lengths), ranks, {tokens, per_pass});
    std::vector<int> given(lengths.size());
    for (const std::vector<Pass>& passes : by_rank) {
      ASSERT_EQ(passes.size(), by_rank[0].size());
      for (const Pass& pass : passes) {
        ASSERT_LE(std::ssize(pass), per_pass);
        for (const MicroBatch& micro_batch : pass) {
          int64_t total = 0;
          for (const int64_t sample : micro_batch) {
            ++given[sample];
            total += lengths[sample];
          }
          ASSERT_TRUE(total <= tokens || micro_batch.size() == 1);
        }
      }
    }
    ASSERT_EQ(given, std::vector<int>(lengths.size(), 1));
  }
}

TEST(Partition, ExactMicroBatchesAreTheSameOnAnyRanks) {
  const auto filled = [](const std::vector<std::vector<Pass>>& by_rank) {
    std::multiset<MicroBatch> all;
    for (const std::vector<Pass>& passes : by_rank) {
      EXPECT_EQ(passes.size(), by_rank[0].size());
      for (const Pass& pass : passes) {
        EXPECT_EQ(pass.size(), 1);
        if (!pass.front().empty()) all.insert(pass.front());
      }
    }
    return all;
  };
  for (uint64_t trial = 0; trial < 200; ++trial) {
    const RandomStream draw = RandomStream(2).at(trial);
    std::vector<int64_t> lengths(draw.bits(0) % 40);
    for (size_t i = 0; i < lengths.size(); ++i) lengths[i] = 1 + draw.at(1).bits(i) % 200;
    const Forest forest(lengths);
    const Batching batching{.micro_batch_tokens = 1 + static_cast<int64_t>(draw.bits(2) % 600), .exact = true};
    const std::multiset<MicroBatch> alone = filled(partition(forest, 1, batching));
    std::vector<int> given(lengths.size());
    for (const MicroBatch& micro_batch : alone) {
      ASSERT_TRUE(forest.rows(micro_batch) <= batching.micro_batch_tokens || micro_batch.size() == 1);
      for (const int64_t sample : micro_batch) ++given[sample];
    }
    ASSERT_EQ(given, std::vector<int>(lengths.size(), 1));
    for (const int ranks : {2, 3, 7}) ASSERT_EQ(filled(partition(forest, ranks, batching)), alone);
  }
}

TEST(Partition, ExactMicroBatchesComeInNumbersThatRanksDivide) {
  for (const auto& [samples, count] :
       {std::pair{5, 1}, {6, 2}, {20, 2}, {21, 4}, {41, 6}, {61, 8}, {81, 12}, {121, 16}})
    EXPECT_EQ(cut_exactly(Forest(std::vector<int64_t>(samples, 100)), 1000).size(), count) << samples << " samples";
}

std::vector<int32_t> random_ids(uint64_t seed, int64_t count) {
  return testing::random_ids(seed, count, TinySettings().vocabulary);
}

TEST(Pitfalls, Packing) {
  comm::Alone group;
  TinyModel tiny({}, group);
  const std::vector<int32_t> b = random_ids(2, 11);
  const auto scores_after = [&](const std::vector<int32_t>& a) {
    unit::PackedBatch batch;
    batch.add({a, a});
    batch.add({b, b});
    // Neither sample's last token predicts anything, and B starts again at position 0.
    EXPECT_EQ(batch.targets.size(), std::max<size_t>(a.size(), 1) - 1 + 10);
    EXPECT_EQ(batch.positions[batch.segments.back().first_query], 0);
    const std::span<const float> scores = tiny.decoder.score({&batch, 1}).last(10);
    return std::vector(scores.begin(), scores.end());
  };
  const std::vector<float> packed = scores_after(random_ids(0, 20));
  EXPECT_EQ(scores_after(random_ids(1, 20)), packed);
  const std::vector<float> alone = scores_after({});
  for (size_t i = 0; i < alone.size(); ++i) EXPECT_NEAR(packed[i], alone[i], 1e-5);
}

// The gradients of one step on 1,200 tokens, which is more than one tile of the head.
Tensors gradients(TinySettings settings) {
  comm::Alone group;
  settings.vocabulary = 2700;
  TinyModel tiny(settings, group);
  const std::vector<int32_t> ids = testing::random_ids(5, 1200, settings.vocabulary);
  std::vector<unit::Sample> samples;
  for (size_t first = 0; first < ids.size(); first += 100) {
    samples.push_back({{std::span(ids).subspan(first, 100), std::span(ids).subspan(first, 100)}});
  }
  tiny.stepper.compute(std::span(samples).first(2));  // A step that is dropped leaves no trace.
  tiny.stepper.compute(samples);
  tiny.store.update([&](const shard::OwnedTile& tile) { tiny.kernels->copy(tile.grad, tile.state[0]); });
  return trained_weights(tiny.store, *tiny.kernels);
}

TEST(Decoder, GradientsDoNotDependOnBlocksTilesOrWhatIsKept) {
  const Tensors want = gradients({.block_rows = 0, .batching = {100}});
  Tensors zeros = want;
  for (auto& [name, values] : zeros) std::ranges::fill(values, 0.0F);
  const double norm = testing::distance(want, zeros);
  ASSERT_GT(norm, 0.01);
  for (const TinySettings& settings :
       std::vector<TinySettings>{{.block_rows = 256, .batching = {1200}},
                                 {.block_rows = 0, .kept_ids = 0, .batching = {1200}},
                                 {.block_rows = 1280, .kept_ids = 1300, .batching = {1200}},
                                 {.block_rows = 512, .batching = {300, 3}},
                                 {.block_rows = 512, .recompute = true, .batching = {300, 3}}}) {
    EXPECT_LT(testing::distance(want, gradients(settings)), 1e-5 * norm) << "blocks of " << settings.block_rows;
  }
}

TEST(Stepper, ANonFiniteStepNeverReachesTheWeights) {
  comm::Alone group;
  TinyModel tiny({}, group);
  const std::vector<int32_t> ids = random_ids(0, 20);
  const Tensors before = trained_weights(tiny.store, *tiny.kernels);
  const Totals totals = tiny.stepper.compute(std::vector<unit::Sample>{{{ids, ids}}});
  EXPECT_THROW(tiny.stepper.commit({.loss = INFINITY, .grad_norm = totals.grad_norm}, {}, 1, 1e-3), RunError);
  EXPECT_THROW(tiny.stepper.commit({.loss = totals.loss, .grad_norm = NAN}, {}, 1, 1e-3), RunError);
  EXPECT_EQ(trained_weights(tiny.store, *tiny.kernels), before);
  tiny.stepper.commit(totals, {}, 1, 1e-3);
  EXPECT_NE(trained_weights(tiny.store, *tiny.kernels), before);
}

}  // namespace
}  // namespace shardtune::step
