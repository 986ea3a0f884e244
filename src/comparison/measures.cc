#include "comparison/measures.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>

#include "base/quantity.h"
#include "eval/chrf.h"
#include "objective/objective.h"

namespace shardtune::comparison {
namespace {

using enum Measure::Goal;
using enum Measure::Unit;
using enum Measure::Role;

constexpr double kNoValue = NAN;
constexpr int64_t kFewestOfAKind = 3;

// Collects one model's measures.
struct Sheet {
  void add(Measure measure, const std::function<double(const Row&, const Attempt&)>& value_of) {
    for (size_t i = 0; i < attempts.size(); ++i) measure.values.push_back(value_of(rows.all[i], attempts[i]));
    measures.push_back(std::move(measure));
  }

  const Rows& rows;
  const Attempts& attempts;
  std::vector<Measure> measures;
};

double loss_per_token(const Row& row, const Attempt& attempt, size_t sequence = 0) {
  if (row.sample.empty()) return kNoValue;
  return -attempt.outputs[sequence] / static_cast<double>(row.sample[sequence].trained_tokens());
}

void add_loss(Sheet& sheet, const char* help, Measure::Role role = kDecides) {
  sheet.add({"loss", "Loss", help, kLower, kNumber, role},
            [](const Row& row, const Attempt& attempt) { return loss_per_token(row, attempt); });
}

void measure_answers(Sheet& sheet) {
  const auto is_answered = [](const Row& row) { return row.most_tokens > 0 && (!row.continues || row.asked); };
  if (std::ranges::any_of(sheet.rows.all, is_answered)) {
    sheet.add({"similarity", "Similarity", "How much of its answer matches the expected one", kHigher, kShare},
              [&](const Row& row, const Attempt& attempt) {
                return is_answered(row) ? eval::chrf(attempt.answer, row.expected) / 100 : kNoValue;
              });
    sheet.add({"exact_match", "Exact match", "Answers that are the expected one, letter for letter", kHigher, kYesOrNo},
              [&](const Row& row, const Attempt& attempt) {
                return !is_answered(row) ? kNoValue : attempt.answer == row.expected ? 1 : 0;
              });
  }
  add_loss(sheet, "How unlikely it finds the expected answer");
}

void measure_pairs(Sheet& sheet) {
  const auto margin = [&](const Row& row, const Attempt& attempt) {
    if (sheet.rows.sums_log_probs) return attempt.outputs[0] - attempt.outputs[1];
    return loss_per_token(row, attempt, 1) - loss_per_token(row, attempt, 0);
  };
  sheet.add({"margin", "Margin", "How much likelier it finds the better answer than the worse one"}, margin);
  sheet.add({"accuracy", "Right choice", "Pairs in which it finds the better answer likelier", kHigher, kYesOrNo},
            [&](const Row& row, const Attempt& attempt) { return margin(row, attempt) > 0 ? 1 : 0; });
  add_loss(sheet, "How unlikely it finds the better answer. Learning from pairs often raises this a little", kInforms);
}

// A model that makes all answers less likely gains on the bad ones, so the gap between the two kinds decides. Each row
// gets its influence on that gap: their mean is the gap, and their spread gives its standard error.
void measure_verdicts(Sheet& sheet) {
  std::array<double, 2> sums{};
  std::array<double, 2> counts{};
  for (size_t i = 0; i < sheet.attempts.size(); ++i) {
    const Row& row = sheet.rows.all[i];
    sums[is_good_answer(row) ? 1 : 0] += loss_per_token(row, sheet.attempts[i]);
    counts[is_good_answer(row) ? 1 : 0] += 1;
  }
  const bool has_both = std::min(counts[0], counts[1]) >= kFewestOfAKind;
  const auto influence = [&](const Row& row, const Attempt& attempt) {
    const size_t own = is_good_answer(row) ? 1 : 0;
    const double excess = loss_per_token(row, attempt) - sums[own] / counts[own];
    return sums[0] / counts[0] - sums[1] / counts[1] +
           (own == 1 ? -excess : excess) * (counts[0] + counts[1]) / counts[own];
  };
  if (has_both) {
    const char* const help = "How much likelier it finds good answers than bad ones";
    sheet.add({.name = "margin", .label = "Margin", .help = help, .is_of_rows = false}, influence);
  }
  const auto loss_if = [](bool is_good) {
    return [is_good](const Row& row, const Attempt& attempt) {
      return is_good_answer(row) == is_good ? loss_per_token(row, attempt) : kNoValue;
    };
  };
  if (counts[1] > 0) {
    sheet.add({"good_loss", "Loss on good answers", "How unlikely it finds them", kLower, kNumber,
               has_both ? kInforms : kDecides},
              loss_if(true));
  }
  if (counts[0] > 0) {
    sheet.add({"bad_loss", "Loss on bad answers", "How unlikely it finds them", kHigher, kNumber,
               counts[1] > 0 ? kInforms : kDecides},
              loss_if(false));
  }
}

double loss_of_classes(Kind kind, std::span<const float> targets, std::span<const double> logits) {
  if (kind == Kind::kClass) return objective::log_sum_exp(logits) - logits[static_cast<size_t>(targets.front())];
  double sum = 0;
  for (size_t k = 0; k < logits.size(); ++k)
    sum += objective::log_sum_exp(std::array{0.0, logits[k]}) - targets[k] * logits[k];
  return sum / static_cast<double>(logits.size());
}

void measure_classes(Sheet& sheet) {
  const Rows& rows = sheet.rows;
  const char* const help = rows.kind == Kind::kClass ? "Rows with the right label" : "Rows with all labels right";
  sheet.add({"accuracy", "Accuracy", help, kHigher, kYesOrNo}, [&](const Row& row, const Attempt& attempt) {
    return predicted_label(rows, attempt.outputs) == expected_label(rows, row) ? 1 : 0;
  });
  sheet.add({"loss", "Loss", "How unlikely it finds the right label", kLower},
            [&](const Row& row, const Attempt& attempt) {
              return loss_of_classes(rows.kind, row.sample.front().targets, attempt.outputs);
            });
}

void measure_numbers(Sheet& sheet) {
  const auto mean_error = [](double power) {
    return [power](const Row& row, const Attempt& attempt) {
      double sum = 0;
      for (size_t k = 0; k < attempt.outputs.size(); ++k)
        sum += std::pow(std::abs(attempt.outputs[k] - row.sample.front().targets[k]), power);
      return sum / static_cast<double>(attempt.outputs.size());
    };
  };
  // Always giving the median would beat the mean by the first of these, but no constant does by the second.
  sheet.add({"mae", "Error", "How far it is from the right number", kLower, kNumber, kInforms}, mean_error(1));
  sheet.add({"mse", "Squared error", "The same, but large mistakes count for more", kLower}, mean_error(2));
}

}  // namespace

bool is_good_answer(const Row& row) { return row.sample.front().targets.front() > 0; }

std::string short_number(double value) {
  const double size = std::abs(value);
  if (size >= 1000 && size < 1e12) return (value < 0 ? "-" : "") + format_count(std::llround(size));
  return size >= 1 ? fmt::format("{:.4g}", value) : fmt::format("{:.3g}", value);
}

std::string predicted_label(const Rows& rows, std::span<const double> outputs) {
  if (rows.kind == Kind::kClass) return rows.classes[std::ranges::max_element(outputs) - outputs.begin()];
  std::vector<std::string> parts;
  for (size_t k = 0; k < outputs.size(); ++k) {
    if (rows.kind == Kind::kNumbers) parts.push_back(short_number(outputs[k]));
    if (rows.kind == Kind::kClasses && outputs[k] > 0) parts.push_back(rows.classes[k]);
  }
  return parts.empty() ? "(no label)" : fmt::to_string(fmt::join(parts, "; "));
}

std::string expected_label(const Rows& rows, const Row& row) {
  const std::vector<float>& targets = row.sample.front().targets;
  if (rows.kind == Kind::kClass) return rows.classes[static_cast<size_t>(targets.front())];
  if (rows.kind == Kind::kNumbers) return fmt::to_string(fmt::join(targets, "; "));
  return predicted_label(rows, std::vector<double>(targets.begin(), targets.end()));
}

std::vector<Measure> measure(const Rows& rows, const Attempts& attempts) {
  Sheet sheet{rows, attempts};
  switch (rows.kind) {
    case Kind::kAnswers:
      measure_answers(sheet);
      break;
    case Kind::kText:
      add_loss(sheet, "How unlikely it finds the text");
      break;
    case Kind::kPairs:
      measure_pairs(sheet);
      break;
    case Kind::kVerdicts:
      measure_verdicts(sheet);
      break;
    case Kind::kRewards:
      sheet.add({"reward", "Reward", "What the run's rewards give its answer"},
                [](const Row& /*row*/, const Attempt& attempt) { return attempt.reward.value_or(kNoValue); });
      break;
    case Kind::kClass:
    case Kind::kClasses:
      measure_classes(sheet);
      break;
    case Kind::kNumbers:
      measure_numbers(sheet);
      break;
  }
  return std::move(sheet.measures);
}

}  // namespace shardtune::comparison
