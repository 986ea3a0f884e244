#include "model/prefix_sharing.h"

#include <gmock/gmock.h>

#include "model/shared_step.h"

namespace shardtune::model {
namespace {

TEST(SharedPrefixes, LeaveTheLossAndEveryGradientAsTheyAreForEachKindOfMixer) {
  for (const char* family : testing::kFamiliesOfEachMixer) {
    SCOPED_TRACE(family);
    testing::TinySettings settings = testing::tiny_family(family);
    const testing::OneStep apart = testing::step_on_alike_samples(settings);
    testing::expect_same_step_as_a_tree(settings, apart);
    settings.recompute = true;
    testing::expect_same_step_as_a_tree(settings, apart);
    settings.make_kernels = ops::make_portable_kernels;
    testing::expect_same_step_as_a_tree(settings, apart);
  }
}

TEST(SharedPrefixes, AreRuledOutByWhateverMakesARowDifferBetweenSamples) {
  using ::testing::HasSubstr;
  using ::testing::Optional;
  const auto why_not = [](const testing::TinySettings& settings, int64_t longest = 100, bool balances = false) {
    return why_no_shared_prefixes(testing::TinyModel::describe(settings), longest, balances);
  };
  EXPECT_THAT(why_not({.config = {{"attention_dropout", 0.1}}}), Optional(HasSubstr("attention_dropout")));
  EXPECT_EQ(why_not(testing::tiny_family("gpt_oss")), std::nullopt);
  EXPECT_THAT(why_not(testing::tiny_family("gpt_oss"), 100, /*balances=*/true), Optional(HasSubstr("router_weight")));
  EXPECT_EQ(why_not(testing::tiny_family("phi3"), 12), std::nullopt);
  EXPECT_THAT(why_not(testing::tiny_family("phi3"), 13), Optional(HasSubstr("LongRoPE")));

  Architecture model = testing::TinyModel::describe({.lora = true});
  EXPECT_EQ(why_no_shared_prefixes(model, 100, false), std::nullopt);
  model.neftune = 5;
  EXPECT_THAT(why_no_shared_prefixes(model, 100, false), Optional(HasSubstr("train.neftune")));
  model.adapter = Adapter::from_options({.rank = 2, .alpha = 4, .dropout = 0.1}, model.config);
  EXPECT_THAT(why_no_shared_prefixes(model, 100, false), Optional(HasSubstr("lora.dropout")));
}

}  // namespace
}  // namespace shardtune::model
