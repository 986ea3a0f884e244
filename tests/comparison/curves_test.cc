#include "comparison/curves.h"

#include <gtest/gtest.h>

#include <cmath>
#include <functional>

#include "base/random.h"

namespace shardtune::comparison {
namespace {

using Shape = std::function<double(double)>;  // Of the share of the run that is done.

constexpr int64_t kSteps = 200;

double settling(double done) { return 1 + 2 * std::exp(-12 * done); }
double falling(double done) { return 3 - 2 * done; }
double level(double /*done*/) { return 2; }
double rising(double done) { return 2 + 2 * done; }
double turning(double done) { return settling(done) + 2 * std::max(done - 0.4, 0.0); }
double memorising(double done) { return 3 * std::exp(-4 * done); }

Curve made_up(const Shape& shape, int64_t every, double noise, uint64_t seed) {
  const RandomStream random = RandomStream(seed).at(every);
  Curve curve;
  for (int64_t step = every == 1 ? 1 : 0; step <= kSteps; step += every)
    curve.push_back({step, shape(static_cast<double>(step) / kSteps) + noise * random.normal(step)});
  return curve;
}

// Of 200 noisy runs. A step's loss is far noisier than that of a fixed set of rows.
int times_read_as(Trend trend, const Shape& training, const Shape& held_out) {
  int times = 0;
  for (uint64_t seed = 0; seed < 200; ++seed) {
    const Curve held = held_out ? made_up(held_out, 20, 0.02, seed) : Curve();
    times += read_curves(made_up(training, 1, 0.3, seed), held).trend == trend ? 1 : 0;
  }
  return times;
}

TEST(Curves, ReadsCleanCurves) {
  const auto read = [](const Shape& training, const Shape& held_out) {
    return read_curves(made_up(training, 1, 0, 0), made_up(held_out, 20, 0, 0));
  };
  EXPECT_EQ(read(falling, falling).trend, Trend::kStillLearning);
  EXPECT_EQ(read(memorising, settling).trend, Trend::kLevelledOff);
  EXPECT_EQ(read(level, level).trend, Trend::kFlat);
  EXPECT_EQ(read(rising, rising).trend, Trend::kWorsening);
  EXPECT_EQ(read(turning, turning).trend, Trend::kWorsening);
  EXPECT_EQ(read(memorising, turning).trend, Trend::kOverfitting);
  EXPECT_EQ(read(memorising, turning).best_step, 80);
  EXPECT_EQ(read(memorising, rising).trend, Trend::kOverfitting);
  EXPECT_EQ(read(memorising, rising).best_step, 0);
}

TEST(Curves, IsNotMisledByNoise) {
  EXPECT_GE(times_read_as(Trend::kStillLearning, falling, falling), 190);
  EXPECT_GE(times_read_as(Trend::kLevelledOff, memorising, settling), 190);
  EXPECT_GE(times_read_as(Trend::kOverfitting, memorising, turning), 190);
  EXPECT_GE(times_read_as(Trend::kWorsening, rising, rising), 190);
  EXPECT_GE(times_read_as(Trend::kFlat, level, level), 180);
  EXPECT_LE(times_read_as(Trend::kOverfitting, memorising, settling), 4);
}

TEST(Curves, ReadsTheTrainingCurveAloneButNeverAsOverfitting) {
  EXPECT_GE(times_read_as(Trend::kStillLearning, falling, nullptr), 190);
  EXPECT_GE(times_read_as(Trend::kLevelledOff, settling, nullptr), 190);
  EXPECT_GE(times_read_as(Trend::kFlat, level, nullptr), 190);
  EXPECT_GE(times_read_as(Trend::kWorsening, rising, nullptr), 190);
  EXPECT_EQ(times_read_as(Trend::kOverfitting, turning, nullptr), 0);
}

TEST(Curves, ClaimsLittleOfFewPoints) {
  EXPECT_EQ(read_curves({}, {}).trend, Trend::kTooShort);
  EXPECT_EQ(read_curves({{1, 3}, {2, 2}, {3, 1}}, {{0, 3}, {3, 1}}).trend, Trend::kTooShort);
  EXPECT_EQ(read_curves({{1, 3}, {2, 3}}, {{0, 3}, {2, 3}}).trend, Trend::kTooShort);
  // Two validations show that it has learnt, but not whether it still does.
  EXPECT_EQ(read_curves(made_up(settling, 1, 0, 0), {{0, 3}, {kSteps, 1}}).trend, Trend::kLevelledOff);
  EXPECT_EQ(read_curves(made_up(falling, 1, 0, 0), {{0, 3}, {kSteps, 4}}).trend, Trend::kOverfitting);
}

TEST(Curves, SeesOverfittingInTheGapWhereNoTurnShows) {
  const Curve training = made_up(memorising, 1, 0.1, 0);
  EXPECT_EQ(read_curves(training, {{0, 3}, {kSteps, 2.4}}).trend, Trend::kOverfitting);
  EXPECT_EQ(read_curves(training, {{0, 3}, {99, 2.5}, {198, 2.41}, {kSteps, 2.4}}).trend, Trend::kOverfitting);
  EXPECT_EQ(read_curves(training, made_up(level, 20, 0, 0)).trend, Trend::kOverfitting);
  EXPECT_NE(read_curves(training, {{0, 3}, {kSteps, 0.5}}).trend, Trend::kOverfitting);
  // These held-out rows are harder from the start.
  EXPECT_NE(read_curves(training, {{0, 6}, {kSteps, 3.5}}).trend, Trend::kOverfitting);
}

TEST(Curves, TakesNoSmallRiseAfterALargeFallForOverfitting) {
  const Curve held_out = {{0, 3}, {40, 0.1}, {80, 0.01}, {120, 0.012}, {160, 0.016}, {200, 0.02}};
  EXPECT_EQ(read_curves(made_up(memorising, 1, 0, 0), held_out).trend, Trend::kLevelledOff);
}

}  // namespace
}  // namespace shardtune::comparison
