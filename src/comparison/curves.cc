#include "comparison/curves.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <span>

#include "base/json.h"
#include "base/quantity.h"
#include "comparison/measures.h"
#include "run/run_folder.h"

namespace shardtune::comparison {
namespace {

using Points = std::span<const Point>;

constexpr size_t kFewestSteps = 10;
constexpr size_t kFewestValidations = 4;
constexpr int64_t kMostDrawnPoints = 200;
// In standard errors. A rise is measured from the lowest of many points, which noise alone puts below the rest.
constexpr double kClearChange = 3;
constexpr double kClearRise = 5;

double mean_of(Points points) {
  double sum = 0;
  for (const Point& point : points) sum += point.value;
  return sum / static_cast<double>(points.size());
}

// The deviation of a point from a smooth curve. For normal noise, a second difference is 1.95 times that on average.
double noise_of(Points points) {
  if (points.size() < 3) return 0;
  double sum = 0;
  for (size_t i = 2; i < points.size(); ++i)
    sum += std::abs(points[i].value - 2 * points[i - 1].value + points[i - 2].value);
  return sum / static_cast<double>(points.size() - 2) / 1.95;
}

// How far `later` lies below `earlier` on average, or 0 if the noise or a hundredth of the value would explain that.
double clear_fall(Points earlier, Points later, double noise) {
  const double fall = mean_of(earlier) - mean_of(later);
  const double error =
      noise * std::sqrt(1 / static_cast<double>(earlier.size()) + 1 / static_cast<double>(later.size()));
  return std::abs(fall) > std::max(kClearChange * error, 0.01 * std::abs(mean_of(later))) ? fall : 0;
}

// A decaying rate flattens the very end of any curve, so `recent` spans about the last two fifths.
Trend trend_after(double gain, double recent) {
  if (gain <= 0) return gain < 0 ? Trend::kWorsening : Trend::kFlat;
  return recent > 0.03 * gain ? Trend::kStillLearning : Trend::kLevelledOff;
}

Trend trend_of_training(Points all) {
  if (all.size() < kFewestSteps) return Trend::kTooShort;
  const size_t fifth = all.size() / 5;
  const double noise = noise_of(all);
  const Points end = all.last(fifth);
  // A quick start shows best in few steps, and a slow one in many.
  double gain = clear_fall(all.first(fifth), end, noise);
  if (gain == 0) gain = clear_fall(all.first(std::max<size_t>(fifth / 4, 1)), end, noise);
  if (gain == 0) gain = clear_fall(all.first(all.size() / 2), all.last(all.size() / 2), noise);
  return trend_after(gain, clear_fall(all.subspan(2 * fifth, fifth + fifth / 2), end, noise_of(all.subspan(fifth))));
}

// The last validation may follow the one before it at once, and then tells nothing more.
Curve evenly_spaced(Curve curve) {
  const size_t size = curve.size();
  if (size > 2 && 2 * (curve[size - 1].step - curve[size - 2].step) < curve[1].step - curve[0].step)
    curve.erase(curve.end() - 2);
  return curve;
}

// Whether under half of what was gained on training rows shows on held-out ones. Few validations may miss the turn of
// their curve, but not this gap.
bool is_left_behind(Points training, Points held_out) {
  const double end = mean_of(training.last(training.size() / 5));
  const double half = (mean_of(training.first(std::max<size_t>(training.size() / 20, 2))) - end) / 2;
  return held_out.front().value - held_out.back().value < half && held_out.back().value - end > half && half > 0;
}

Curve read_log(const fs::path& file, const char* metric) {
  Curve curve;
  std::ifstream lines(file);
  for (std::string text; std::getline(lines, text);) {
    const Json line = Json::parse(text, nullptr, /*allow_exceptions=*/false);
    const auto has = [&](const char* key) { return line.contains(key) && line.at(key).is_number(); };
    if (has("step") && has(metric) && !line.contains("result")) curve.push_back({line.at("step"), line.at(metric)});
  }
  return curve;
}

Json thinned(Points all) {
  Json columns = {{"step", Json::array()}, {"value", Json::array()}};
  const auto stride = static_cast<size_t>(ceil_div(std::ssize(all), kMostDrawnPoints));
  for (size_t first = 0; first < all.size(); first += stride) {
    const Points part = all.subspan(first, std::min(stride, all.size() - first));
    columns["step"].push_back(part.back().step);
    columns["value"].push_back(mean_of(part));
  }
  return columns;
}

Curve negated(Curve curve) {
  for (Point& point : curve) point.value = -point.value;
  return curve;
}

std::string explain(const Reading& reading, const char* metric, int64_t result_step) {
  const std::string subject = fmt::format("The {} on {} rows", metric, reading.best_step ? "held-out" : "training");
  const int64_t best = reading.best_step.value_or(0);
  switch (reading.trend) {
    case Trend::kTooShort:
      return "The run has too few steps for its curves to show a trend. Train for longer to see one.";
    case Trend::kFlat:
      return subject + " has not clearly changed. Train for longer or with a higher learning rate, and check the data.";
    case Trend::kStillLearning:
      return subject + " was still improving near the end. Training for longer will probably help.";
    case Trend::kLevelledOff:
      return subject + " improved, and then settled. More or better examples will help more than more steps.";
    case Trend::kWorsening:
      return subject + " got worse as training went on. Try a lower learning rate.";
    case Trend::kOverfitting:
      break;
  }
  if (!reading.best_step) {
    return fmt::format(
        "The {} improved far more on training rows than on held-out ones: the model learnt its examples by heart. "
        "Train for fewer steps, or add more examples.",
        metric);
  }
  return fmt::format(
      "{} was best {} and then got worse, while that on training rows improved: the model learnt its examples by "
      "heart. {}",
      subject, best == 0 ? "before training" : "at step " + format_count(best),
      best == result_step ? "The run kept the best step as its result."
                          : "Train for fewer steps, or add more examples.");
}

}  // namespace

Reading read_curves(const Curve& training, const Curve& held_out) {
  const Trend trained = trend_of_training(training);
  if (held_out.size() < 2) return {trained};
  const Curve even = evenly_spaced(held_out);
  const Points all = even;
  const Point best = *std::ranges::min_element(all, {}, &Point::value);
  // The first steps bend the curve most, which is not noise.
  const double noise = all.size() > kFewestValidations ? noise_of(all.subspan((all.size() + 2) / 5)) : 0;
  const bool has_learnt = trained == Trend::kStillLearning || trained == Trend::kLevelledOff;
  const double rise = all.back().value - best.value;
  if (rise > std::max({kClearRise * noise, 0.02 * (all.front().value - best.value), 0.02 * std::abs(best.value)})) {
    // Training that breaks down late ends far above its own best, though it may be below its start.
    const size_t fifth = training.size() / 5;
    const bool broke_down = has_learnt && clear_fall(Points(training).subspan(2 * fifth, fifth),
                                                     Points(training).last(fifth), noise_of(training)) < 0;
    return {has_learnt && !broke_down ? Trend::kOverfitting : Trend::kWorsening, best.step};
  }
  const size_t quarter = std::max<size_t>(all.size() / 4, 1);
  const double gain = clear_fall(all.first(1), all.last(quarter), noise);
  const bool is_sparse = all.size() < kFewestValidations;
  if (has_learnt && (is_sparse || gain <= 0) && is_left_behind(training, all)) return {Trend::kOverfitting};
  if (is_sparse && (gain > 0 || trained == Trend::kTooShort)) return {trained};
  const double recent = clear_fall(all.subspan((all.size() - 1) / 2, quarter), all.last(quarter), noise);
  return {trend_after(gain, recent), best.step};
}

Json describe_curves(const fs::path& folder, bool has_rewards, int64_t result_step) {
  constexpr std::array<std::array<const char*, 2>, 6> kNames = {{{"too_short", "Too short to tell"},
                                                                 {"flat", "Not learning"},
                                                                 {"still_learning", "Still learning"},
                                                                 {"levelled_off", "Levelled off"},
                                                                 {"overfitting", "Overfitting"},
                                                                 {"worsening", "Getting worse"}}};
  const char* const metric = has_rewards ? "reward" : "loss";
  const Curve training = read_log(folder / run::RunFolder::kMetricsFile, metric);
  const Curve held_out = read_log(folder / run::RunFolder::kEvalFile, metric);
  const Reading reading =
      has_rewards ? read_curves(negated(training), negated(held_out)) : read_curves(training, held_out);
  std::string text = explain(reading, metric, result_step);
  if (held_out.empty()) text += " Without held-out rows, the curves cannot show overfitting.";
  if (held_out.size() > 1 && !reading.best_step)
    text += fmt::format(" On held-out rows, the {} went from {} to {}.", metric, short_number(held_out.front().value),
                        short_number(held_out.back().value));
  const auto [name, title] = kNames[static_cast<size_t>(reading.trend)];
  return {{"reading", name},
          {"title", title},
          {"text", text},
          {"label", has_rewards ? "Reward" : "Loss"},
          {"help", has_rewards ? "Higher is better" : "Lower is better"},
          {"training", thinned(training)},
          {"held_out", thinned(held_out)}};
}

}  // namespace shardtune::comparison
