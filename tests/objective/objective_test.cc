#include "objective/objective.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>

#include "objective/grpo.h"

namespace shardtune::objective {
namespace {

using testing::DoubleNear;
using testing::Each;
using testing::ElementsAre;
using testing::Pointwise;

TEST(Advantages, AreExactlyZeroWhereAllRewardsAreAlike) {
  // Three tenths, summed and divided by three, are not a tenth, and 1e-4 would magnify the difference.
  const std::vector<std::optional<double>> rewards = {0.1, 0.1, 0.1, {}, {}, {}, {}, 7, {}};
  EXPECT_THAT(advantages(rewards, {.name = Loss::kGrpo, .generations = 3}), Each(0.0));
}

TEST(Advantages, LeaveOutACompletionWithNoReward) {
  const std::vector<std::optional<double>> rewards = {1, {}, 3};
  const double scale = 1 / (std::sqrt(2.0) + 1e-4);
  EXPECT_THAT(advantages(rewards, {.name = Loss::kGrpo, .generations = 3}),
              Pointwise(DoubleNear(1e-12), std::vector{-scale, 0.0, scale}));
}

TEST(Kto, GivesEachPromptTheAnswerBeforeItWithinTheLimit) {
  const unit::OwnedSequence first = unit::OwnedSequence::of(std::vector{1, 2, 3}, std::vector{4});
  const unit::OwnedSequence second = unit::OwnedSequence::of(std::vector{5}, std::vector{6, 7, 8});
  const std::vector<unit::Sample> step = {{first.view()}, {second.view()}};
  const std::unique_ptr<Objective> kto = make_objective({.name = Loss::kKto, .max_length = 5}, 0);
  const std::vector<unit::OwnedSequence> mismatched = kto->baseline_sequences(step);
  ASSERT_EQ(mismatched.size(), 2);
  EXPECT_THAT(mismatched[0].ids, ElementsAre(1, 2, 3, 6, 7));
  EXPECT_THAT(mismatched[0].labels, ElementsAre(-1, -1, -1, 6, 7));
  EXPECT_THAT(mismatched[1].ids, ElementsAre(5, 4));
  EXPECT_TRUE(kto->baseline_sequences(std::span(step).first(1)).empty());
}

TEST(Orpo, StaysFiniteForAnAnswerThatTheModelIsSureOf) {
  const unit::OwnedSequence text = unit::OwnedSequence::of(std::vector{1, 2}, std::vector{3});
  const unit::Sample pair = {text.view(), text.view()};
  const std::vector<double> scores = {-1, 0, -2};
  std::vector<double> slopes(3);
  const double loss = make_objective({.name = Loss::kOrpo}, 0)->loss({pair, scores, {}, {1, 2}}, slopes);
  EXPECT_TRUE(std::isfinite(loss));
  EXPECT_THAT(slopes, Each(testing::Truly([](double slope) { return std::isfinite(slope); })));
}

}  // namespace
}  // namespace shardtune::objective
