// Replicas of known speeds and seeded noise set their shares, with numbers in the place of clocks.
#include "quorum/pace.h"

#include <algorithm>
#include <numeric>
#include <random>

#include "quorum/share.h"
#include "support/support.h"

namespace shardtune::quorum {
namespace {

using ::testing::DoubleNear;
using ::testing::ElementsAre;

class Race {
 public:
  // Each replica's time in a step is off by up to `noise` of itself, and now and then ten times as long.
  Race(const std::vector<int64_t>& ranks, double noise, uint64_t seed)
      : meters_(ranks.size()), noise_(noise), random_(seed) {
    for (const int64_t count : ranks) paces_.push_back({count});
  }

  // Returns how often the weights changed.
  int run(int steps, const std::vector<double>& tokens_a_second) {
    int changes = 0;
    for (int step = 0; step < steps; ++step) {
      const std::vector<int64_t> before = weights_of(paces_);
      take_step(before, tokens_a_second);
      rebalance(paces_);
      changes += weights_of(paces_) == before ? 0 : 1;
    }
    return changes;
  }

  std::vector<double> shares() const {
    std::vector<double> fractions(paces_.size());
    for (int i = 0; i < std::ssize(paces_); ++i) fractions[i] = Share{i, weights_of(paces_)}.fraction();
    return fractions;
  }

 private:
  double uniform() { return static_cast<double>(random_() % 1000) / 1000; }

  void take_step(const std::vector<int64_t>& weights, const std::vector<double>& tokens_a_second) {
    std::vector<int64_t> lengths(48);
    for (int64_t& length : lengths) length = 20 + static_cast<int64_t>(random_() % 200);
    std::vector<int64_t> tokens(weights.size());
    std::vector<double> seconds(weights.size());
    for (int i = 0; i < std::ssize(weights); ++i) {
      for (const int64_t sample : Share{i, weights}.choose(lengths)) tokens[i] += lengths[sample];
      const double luck = uniform() < 0.02 ? 10 : 1 + noise_ * (2 * uniform() - 1);
      seconds[i] = luck * static_cast<double>(tokens[i]) / tokens_a_second[i];
    }
    for (size_t i = 0; i < weights.size(); ++i) {
      meters_[i].add(tokens[i], seconds[i], std::ranges::max(seconds));
      paces_[i].speed = meters_[i].speed();
    }
  }

  std::vector<Pace> paces_;
  std::vector<Speedometer> meters_;
  double noise_;
  std::mt19937_64 random_;
};

TEST(Pace, ReplicasOfLikeSpeedKeepTheSplitByRanksThroughNoiseAndPauses) {
  for (uint64_t seed = 0; seed < 5; ++seed) {
    EXPECT_EQ(Race({2, 2, 2}, 0.3, seed).run(1000, {1000, 1030, 970}), 0) << seed;
    Race unlike({3, 1}, 0.3, seed);
    EXPECT_EQ(unlike.run(1000, {3000, 1000}), 0) << seed;
    EXPECT_THAT(unlike.shares(), ElementsAre(0.75, 0.25));
  }
}

TEST(Pace, SharesFollowTheSpeedsAndThenStay) {
  for (uint64_t seed = 0; seed < 5; ++seed) {
    SCOPED_TRACE(seed);
    Race race({1, 1, 1}, 0.05, seed);
    race.run(2 * Speedometer::kReadings, {500, 1500, 3000});
    EXPECT_THAT(race.shares(), ElementsAre(DoubleNear(0.1, 0.01), DoubleNear(0.3, 0.03), DoubleNear(0.6, 0.03)));
    EXPECT_EQ(race.run(500, {500, 1500, 3000}), 0);

    race.run(2 * Speedometer::kReadings, {1000, 1000, 1000});
    EXPECT_THAT(race.shares(), ::testing::Each(1.0 / 3));
  }
}

TEST(Pace, AReplicaThatAlmostStoodStillGetsItsShareBack) {
  Race race({1, 1}, 0.05, 0);
  race.run(2 * Speedometer::kReadings, {1, 1000});
  EXPECT_LT(race.shares().front(), 0.01);
  race.run(2 * Speedometer::kReadings, {1000, 1000});
  EXPECT_THAT(race.shares(), ElementsAre(0.5, 0.5));
}

TEST(Pace, StepsTooShortToTimeAreReadTogether) {
  EXPECT_EQ(Race({1, 1}, 0.05, 0).run(100, {1e6, 1e7}), 0);
  EXPECT_EQ(Race({1, 1}, 0.05, 0).run(2000, {1e6, 1e7}), 1);
}

TEST(Pace, ANewcomerIsTakenToBeAsFastAsTheOthersRankForRank) {
  EXPECT_THAT(weights_of(std::vector<Pace>{{4}, {3}}), ElementsAre(4, 3));
  EXPECT_THAT(weights_of(std::vector<Pace>{{4, 500}, {3}, {2, 100}}), ElementsAre(500, 300, 100));
}

}  // namespace
}  // namespace shardtune::quorum
