// The ways to take a long sample in less memory, none of which may change the result.
#include <gtest/gtest.h>

#include "generate/tiny_sampling.h"
#include "step/tiny_run.h"

namespace shardtune::model {
namespace {

class LongSample : public ::testing::TestWithParam<std::tuple<const char*, bool>> {
 protected:
  LongSample() { whole_.lora = std::get<1>(GetParam()); }

  testing::TinySettings whole_ = testing::tiny_family(std::get<0>(GetParam()));
};

TEST_P(LongSample, TilesChangeOnlyRoundingAndRecomputationAndOffloadNoBit) {
  testing::TinySettings settings = whole_;
  settings.batching = {40, 2};
  settings.tile_tokens = 17;
  const testing::Trained tiled = testing::train(settings, 1);
  EXPECT_TRUE(testing::equals(tiled, testing::train(whole_, 1)));

  settings.recompute = true;
  settings.inputs_to = InputOffload::To::kDisk;
  EXPECT_EQ(testing::train(settings, 1).end, tiled.end);
  settings.recomputed_layers = 1;
  settings.inputs_to = InputOffload::To::kHost;
  EXPECT_EQ(testing::train(settings, 1).end, tiled.end);
}

INSTANTIATE_TEST_SUITE_P(FamiliesFullAndLora, LongSample,
                         ::testing::Combine(::testing::ValuesIn(testing::kDecodingFamilies), ::testing::Bool()));

TEST(RecomputedLayers, CountALayerWithItsExpertsAsOne) {
  const Architecture model = testing::TinyModel::describe(testing::tiny_family("gpt_oss"));
  ASSERT_GT(model.layers.size(), 2);
  EXPECT_EQ(recomputable_layers(model), 2);
  DecoderOptions options{.trained_tokens = 1};
  EXPECT_EQ(lowest_kept_layer(model, options), 0);
  options.recompute = true;
  EXPECT_EQ(lowest_kept_layer(model, options), std::ssize(model.layers));
  options.recomputed_layers = 1;
  EXPECT_EQ(lowest_kept_layer(model, options), std::ssize(model.layers) / 2);
}

}  // namespace
}  // namespace shardtune::model
