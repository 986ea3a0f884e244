#include "plan/automatic_settings.h"

#include <gtest/gtest.h>

namespace shardtune::planning {
namespace {

using BatchAndEpochs = std::pair<int64_t, double>;

BatchAndEpochs resolved(int64_t samples, const recipe::TrainOptions& given = {}) {
  const Length length = resolve_length({.train = given}, {&samples, 1});
  return {length.batch, length.epochs};
}

TEST(AutomaticSteps, ShrinkTheBatchAndThenRepeatTheData) {
  EXPECT_EQ(resolved(100'000), BatchAndEpochs(16, 1));
  EXPECT_EQ(resolved(800), BatchAndEpochs(16, 1));
  EXPECT_EQ(resolved(500), BatchAndEpochs(8, 1));
  EXPECT_EQ(resolved(110), BatchAndEpochs(4, 2));
  EXPECT_EQ(resolved(40), BatchAndEpochs(4, 5));
  EXPECT_EQ(resolved(1), BatchAndEpochs(4, 5));
}

TEST(AutomaticSteps, LeaveWhatIsGiven) {
  EXPECT_EQ(resolved(100, {.batch = 16}), BatchAndEpochs(16, 5));
  EXPECT_EQ(resolved(100, {.epochs = 1}), BatchAndEpochs(4, 1));
  EXPECT_EQ(resolved(100, {.epochs = 10}), BatchAndEpochs(16, 10));
  EXPECT_EQ(resolved(100, {.steps = 8}), BatchAndEpochs(16, 1));
}

TEST(AutomaticSteps, RoundAFractionOfAnEpochUp) {
  const auto steps = [](double epochs) {
    const int64_t samples = 100;
    return resolve_length({.train = {.epochs = epochs, .batch = 16}}, {&samples, 1}).steps;
  };
  EXPECT_EQ(steps(0.001), 1);
  EXPECT_EQ(steps(0.5), 4);
  EXPECT_EQ(steps(2.5), 18);
  EXPECT_EQ(steps(3), 21);
}

}  // namespace
}  // namespace shardtune::planning
