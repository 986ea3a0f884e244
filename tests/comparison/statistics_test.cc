#include "comparison/statistics.h"

#include <gtest/gtest.h>

#include <cmath>
#include <vector>

#include "base/json.h"
#include "base/random.h"
#include "comparison/findings.h"

namespace shardtune::comparison {
namespace {

using Values = std::vector<double>;

TEST(PairedTest, GivesTheTextbookResultOnStudentsSleepData) {
  const PairedTest test = PairedTest::of(Values{0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0},
                                         Values{1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4});
  EXPECT_NEAR(test.p_value, 0.002833, 1e-6);
  EXPECT_EQ(test.higher, 9);
  EXPECT_EQ(test.lower, 0);
  EXPECT_EQ(test.direction(1), 1);
}

TEST(PairedTest, CountsOnlyTheRowsThatChangedFromWrongToRightOrBack) {
  const PairedTest test = PairedTest::of(Values{0, 0, 0, 0, 0, 1, 1, 1, NAN}, Values{1, 1, 1, 1, 1, 1, 1, 1, 1});
  EXPECT_EQ(test.rows, 8);
  EXPECT_DOUBLE_EQ(test.p_value, 2.0 / 32);
  EXPECT_EQ(test.direction(1), 0);
  EXPECT_EQ(PairedTest::of(Values(6, 1), Values(6, 0)).direction(1), -1);
  EXPECT_EQ(PairedTest::of(Values(6, 1), Values(6, 0)).direction(2), 0);
}

TEST(PairedTest, FindsNothingInFewRowsOrATinyChange) {
  EXPECT_EQ(PairedTest::of(Values{5, 6, 7}, Values{1, 2.01, 3}).direction(1), 0);
  EXPECT_EQ(PairedTest::of(Values(50, 2), Values(50, 2.0005)).direction(1), 0);
  EXPECT_EQ(PairedTest::of(Values(50, 2), Values(50, 2)).p_value, 1);
  EXPECT_EQ(PairedTest::of({}, {}).direction(1), 0);
}

// Answers of one token each, of which one in four is bad. `gain` is added to the good ones' log-probabilities.
int kto_verdicts_of_a_change(double shift, double gain) {
  const std::vector<int32_t> ids = {1, 2};
  const std::vector<int32_t> labels = {-1, 2};
  int verdicts = 0;
  for (uint64_t seed = 0; seed < 400; ++seed) {
    const RandomStream random(seed);
    Rows rows{.kind = Kind::kVerdicts};
    Rival base;
    Attempts tuned;
    for (uint64_t i = 0; i < 60; ++i) {
      const bool is_good = i % 4 != 0;
      rows.all.push_back({.sample = {{.ids = ids, .labels = labels, .targets = {is_good ? 1.0F : 0.0F}}}});
      const double start = -8 + random.normal(2 * i);
      base.attempts.push_back({.outputs = {start}});
      tuned.push_back({.outputs = {start + shift + (is_good ? gain : 0) + 0.3 * random.normal(2 * i + 1)}});
    }
    verdicts += describe_findings(rows, base, tuned, "").at("verdict").at("name") != "unclear" ? 1 : 0;
  }
  return verdicts;
}

TEST(Findings, DoesNotRewardAModelForMakingGoodAndBadAnswersLikelierAlike) {
  EXPECT_LE(kto_verdicts_of_a_change(/*shift=*/3, /*gain=*/0), 32);
  EXPECT_GE(kto_verdicts_of_a_change(/*shift=*/-3, /*gain=*/0.5), 390);
}

TEST(Findings, SaysSoWhenOneScoreIsBetterAndAnotherWorse) {
  Rows rows{.kind = Kind::kClass, .classes = {"no", "yes"}};
  Rival base;
  Attempts tuned;
  // The tuned model is right more often, but very sure of its mistakes.
  for (int i = 0; i < 100; ++i) {
    rows.all.push_back({.index = i, .sample = {{.targets = {1}}}});
    base.attempts.push_back({.outputs = {0.1, 0}});
    tuned.push_back({.outputs = {i % 2 == 0 ? -0.1 : 20, 0}});
  }
  const Json found = describe_findings(rows, base, tuned, "Expected");
  EXPECT_EQ(found.at("verdict").at("name"), "mixed");
  EXPECT_EQ(found.at("rows").front().at("tuned").at("answer"), "no");
  EXPECT_EQ(found.at("rows").back().at("change"), "better");
}

}  // namespace
}  // namespace shardtune::comparison
