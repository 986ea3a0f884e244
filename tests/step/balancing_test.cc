#include "step/balancing.h"

#include <gmock/gmock.h>

namespace shardtune::step {
namespace {

using PerExpert = std::vector<double>;

TEST(Balance, AnEvenLoadCostsTheNumberOfChosenExperts) {
  // Three routers, at each of which ten tokens choose two of four experts.
  EXPECT_DOUBLE_EQ(Balance::of(PerExpert(12, 5), PerExpert(4, 7.5), 10).loss, 2);
}

TEST(Balance, OneExpertForAllCostsTheNumberOfExperts) {
  EXPECT_DOUBLE_EQ(Balance::of(PerExpert{10, 0, 0, 0}, PerExpert{10, 0, 0, 0}, 10).loss, 4);
}

TEST(Balance, RoutersArePooledAndTheSlopesAreThoseOfTheLoss) {
  const PerExpert counts = {3, 1, 0, 2, 0, 2};
  const PerExpert shares = {4.5, 1.5, 2};
  const Balance balance = Balance::of(counts, shares, 4);
  EXPECT_DOUBLE_EQ(balance.loss, 3 * (5 * 4.5 + 1 * 1.5 + 2 * 2) / (8 * 8));
  ASSERT_EQ(balance.slopes.size(), shares.size());
  for (size_t expert = 0; expert < shares.size(); ++expert) {
    PerExpert more = shares;
    ++more[expert];
    EXPECT_DOUBLE_EQ(balance.slopes[expert], Balance::of(counts, more, 4).loss - balance.loss);
  }
}

TEST(Balance, AStepWithoutTokensCostsNothing) {
  const Balance balance = Balance::of(PerExpert(6), PerExpert(3), 0);
  EXPECT_EQ(balance.loss, 0);
  EXPECT_EQ(balance.slopes, PerExpert(3));
}

TEST(LoadSummary, IsTheMeanOverTheRouters) {
  const LoadSummary load = LoadSummary::of(PerExpert{2, 2, 2, 2, 6, 0, 2, 0}, 4);
  EXPECT_DOUBLE_EQ(load.busiest, (1.0 + 3.0) / 2);
  EXPECT_DOUBLE_EQ(load.idle, (0 + 0.5) / 2);
}

TEST(LoadSummary, WithoutTokensEveryExpertIsIdle) {
  const LoadSummary load = LoadSummary::of(PerExpert(8), 4);
  EXPECT_EQ(load.busiest, 0);
  EXPECT_EQ(load.idle, 1);
}

}  // namespace
}  // namespace shardtune::step
