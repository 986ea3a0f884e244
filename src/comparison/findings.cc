#include "comparison/findings.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_split.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/json.h"
#include "base/quantity.h"
#include "comparison/measures.h"
#include "comparison/statistics.h"
#include "data/text_tools.h"

namespace shardtune::comparison {
namespace {

using Measures = std::vector<Measure>;
using Texts = std::vector<std::string>;

constexpr size_t kMostShownBytes = 2000;

int sign_of(const Measure& measure) { return measure.goal == Measure::Goal::kHigher ? 1 : -1; }

const char* name_of_change(int change, const char* none) { return change > 0 ? "better" : change < 0 ? "worse" : none; }

Json describe_value(const Measure& measure, double value) {
  if (!std::isfinite(value)) return {{"value", nullptr}, {"text", "none"}};
  if (measure.unit == Measure::Unit::kNumber) return {{"value", value}, {"text", short_number(value)}};
  // Only all is 100%, and only none is 0%.
  const double percent = value > 0 && value < 1 ? std::clamp(100 * value, 1.0, 99.0) : 100 * value;
  return {{"value", value}, {"text", fmt::format("{:.0f}%", percent)}};
}

Json describe_row_value(const Measure& measure, double value) {
  if (measure.unit != Measure::Unit::kYesOrNo) return describe_value(measure, value);
  return {{"value", value}, {"text", value > 0 ? "yes" : "no"}};
}

// Of a long text, the start and the end.
std::string shortened(std::string_view text) {
  if (text.size() <= kMostShownBytes) return std::string(text);
  std::string_view end = text.substr(text.size() - kMostShownBytes / 2);
  while (!end.empty() && (static_cast<unsigned char>(end.front()) & 0xC0U) == 0x80) end.remove_prefix(1);
  return fmt::format("{} […] {}", text.substr(0, data::utf8_length(text.substr(0, kMostShownBytes / 2))), end);
}

// Takes the lines that all prompts begin and end with, such as a system text and the roles' names, out of each.
std::string take_shared_lines(Texts& prompts) {
  std::vector<Texts> lines(prompts.size());
  std::ranges::transform(prompts, lines.begin(),
                         [](const std::string& text) -> Texts { return absl::StrSplit(text, '\n'); });
  if (std::ranges::count(prompts, prompts.front()) == std::ssize(prompts)) return "";
  const Texts first = lines.front();
  const size_t fewest = std::ranges::min_element(lines, {}, &Texts::size)->size();
  size_t head = 0;
  size_t tail = 0;
  const auto shares_head = [&](const Texts& own) { return own[head] == first[head]; };
  const auto shares_tail = [&](const Texts& own) {
    return own[own.size() - 1 - tail] == first[first.size() - 1 - tail];
  };
  while (head + 1 < fewest && std::ranges::all_of(lines, shares_head)) ++head;
  while (head + tail + 1 < fewest && std::ranges::all_of(lines, shares_tail)) ++tail;
  if (head + tail == 0) return "";
  for (size_t i = 0; i < prompts.size(); ++i)
    prompts[i] = fmt::to_string(fmt::join(std::span(lines[i]).subspan(head, lines[i].size() - head - tail), "\n"));
  Texts frame(first.begin(), first.begin() + static_cast<ptrdiff_t>(head));
  frame.emplace_back("…");
  frame.insert(frame.end(), first.end() - static_cast<ptrdiff_t>(tail), first.end());
  return shortened(fmt::to_string(fmt::join(frame, "\n")));
}

Json describe_references(const Rows& rows, const Row& row, const std::string& expected) {
  Json all = Json::array();
  const auto add = [&](const std::string& label, const std::string& text) {
    if (!text.empty()) all.push_back({{"label", label}, {"text", shortened(text)}});
  };
  if (rows.kind == Kind::kPairs) {
    add("Better answer", row.expected);
    add("Worse answer", row.rejected);
  } else if (rows.kind == Kind::kVerdicts) {
    add(is_good_answer(row) ? "Good answer" : "Bad answer", row.expected);
  } else {
    add(rows.kind == Kind::kText ? "The text goes on" : expected,
        has_head(rows.kind) ? expected_label(rows, row) : row.expected);
  }
  return all;
}

Json describe_attempt(const Rows& rows, size_t row, const Attempt& attempt, const Measures& measures) {
  Json side = {{"answer", has_head(rows.kind) ? predicted_label(rows, attempt.outputs) : shortened(attempt.answer)},
               {"cut", attempt.is_cut},
               {"scores", Json::object()}};
  for (const Measure& one : measures) {
    if (one.is_of_rows && std::isfinite(one.values[row]))
      side["scores"][one.name] = describe_row_value(one, one.values[row]);
  }
  return side;
}

// By the first of the row's measures in which the two differ.
int change_on(size_t row, const Measures& base, const Measures& tuned) {
  for (size_t k = 0; k < base.size(); ++k) {
    const int change = change_between(base[k].values[row], tuned[k].values[row]);
    if (base[k].is_of_rows && change != 0) return change * sign_of(base[k]);
  }
  return 0;
}

// By the tuned model's measures in turn. Good and bad answers have no scale in common, so there the change counts.
std::vector<size_t> worst_first(const Rows& rows, const Measures& base, const Measures& tuned) {
  std::vector<std::vector<double>> merits(rows.all.size());
  for (size_t row = 0; row < merits.size(); ++row) {
    for (size_t k = 0; k < tuned.size(); ++k) {
      const double start = rows.kind == Kind::kVerdicts && !base.empty() ? base[k].values[row] : 0;
      const double merit = sign_of(tuned[k]) * (tuned[k].values[row] - start);
      if (tuned[k].is_of_rows && std::isfinite(merit)) merits[row].push_back(merit);
    }
    if (merits[row].empty()) merits[row].push_back(INFINITY);
  }
  std::vector<size_t> order(merits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](size_t first, size_t second) { return merits[first] < merits[second]; });
  return order;
}

Json describe_scores(const Measures& base, const Measures& tuned) {
  const int64_t tests = std::ranges::count(tuned, Measure::Role::kDecides, &Measure::role);
  Json scores = Json::array();
  for (size_t k = 0; k < tuned.size(); ++k) {
    const Measure& one = tuned[k];
    const PairedTest test = PairedTest::of(base.empty() ? one.values : base[k].values, one.values);
    const bool is_higher = sign_of(one) > 0;
    Json& score =
        scores.emplace_back(Json{{"name", one.name},
                                 {"label", one.label},
                                 {"help", fmt::format("{}. {} is better.", one.help, is_higher ? "Higher" : "Lower")},
                                 {"decides", one.role == Measure::Role::kDecides},
                                 {"rows", test.rows},
                                 {"base", nullptr},
                                 {"tuned", describe_value(one, test.rows > 0 ? test.tuned_mean : NAN)},
                                 {"verdict", "none"},
                                 {"p_value", nullptr},
                                 {"tally", ""}});
    if (base.empty() || test.rows == 0) continue;
    score["base"] = describe_value(one, test.base_mean);
    score["verdict"] = name_of_change(test.direction(tests) * sign_of(one), "unclear");
    score["p_value"] = test.p_value;
    if (!one.is_of_rows) continue;
    score["tally"] = fmt::format("Better on {} of {}, worse on {}", is_higher ? test.higher : test.lower,
                                 counted(test.rows, "row"), is_higher ? test.lower : test.higher);
  }
  return scores;
}

// As in "similarity and loss".
std::string scores_that_are(const char* verdict, const Json& scores) {
  Texts labels;
  for (const Json& score : scores) {
    if (score.at("decides") == true && score.at("verdict") == verdict)
      labels.push_back(absl::AsciiStrToLower(score.at("label").get<std::string>()));
  }
  if (labels.size() < 2) return labels.empty() ? "" : labels.front();
  return fmt::format("{} and {}", fmt::join(std::span(labels).first(labels.size() - 1), ", "), labels.back());
}

Json verdict_of(const char* name, const std::string& title, const std::string& text) {
  return {{"name", name}, {"title", title}, {"text", text}};
}

Json describe_verdict(const Json& scores, const std::string& rival, int64_t rows) {
  const std::string better = scores_that_are("better", scores);
  const std::string worse = scores_that_are("worse", scores);
  const std::string unclear = scores_that_are("unclear", scores);
  const std::string start = fmt::format("On {}, the tuned model", counted(rows, "row"));
  if (better.empty() && worse.empty()) {
    return verdict_of("unclear", "No clear difference",
                      fmt::format("{} and {} differ by no more than chance could explain. {}", start, rival,
                                  rows < 30 ? "So few rows can show only a large difference."
                                            : "A small difference may need more rows to show."));
  }
  const std::string rest = unclear.empty() ? "" : fmt::format(" There is no clear difference in {}.", unclear);
  if (!better.empty() && !worse.empty()) {
    return verdict_of(
        "mixed", "Better in some ways, worse in others",
        fmt::format("{} is clearly better than {} in {}, but worse in {}.{}", start, rival, better, worse, rest));
  }
  const char* const name = worse.empty() ? "better" : "worse";
  return verdict_of(
      name, worse.empty() ? "The tuned model is better" : "The tuned model is worse",
      fmt::format("On {} it is clearly {} than {} in {}.{}", counted(rows, "row"), name, rival, better + worse, rest));
}

}  // namespace

Rival Rival::start_of(const recipe::Recipe& recipe) {
  if (recipe.train.from_scratch) return {"Untrained model", "the untrained model"};
  // "Base model" would be read as the model under the earlier adapter, which is what a model card names so.
  if (!recipe.lora.init.empty()) return {"Before this run", "the model before this run"};
  return {"Base model", "the base model"};
}

Json describe_no_findings(const std::string& title, const std::string& text) {
  return {{"against", nullptr},
          {"verdict", verdict_of("none", title, text)},
          {"scores", Json::array()},
          {"shared_prompt", ""},
          {"rows", Json::array()}};
}

Json describe_findings(const Rows& rows, const std::optional<Rival>& rival, const Attempts& tuned,
                       const std::string& expected) {
  const Measures of_tuned = measure(rows, tuned);
  const Measures of_base = rival ? measure(rows, rival->attempts) : Measures();
  Json found = describe_no_findings("Nothing to compare with",
                                    "The model that the run started from is missing, so only the tuned one is scored.");
  found["scores"] = describe_scores(of_base, of_tuned);
  if (rival) {
    found["against"] = rival->label;
    found["verdict"] = describe_verdict(found.at("scores"), rival->phrase, std::ssize(rows.all));
  }
  Texts prompts(rows.all.size());
  std::ranges::transform(rows.all, prompts.begin(), &Row::prompt);
  found["shared_prompt"] = take_shared_lines(prompts);
  Json& described = found["rows"];
  for (const size_t i : worst_first(rows, of_base, of_tuned)) {
    described.push_back({{"sample", rows.all[i].index},
                         {"prompt", shortened(data::trimmed(prompts[i]))},
                         {"references", describe_references(rows, rows.all[i], expected)},
                         {"base", rival ? describe_attempt(rows, i, rival->attempts[i], of_base) : Json()},
                         {"tuned", describe_attempt(rows, i, tuned[i], of_tuned)},
                         {"change", name_of_change(change_on(i, of_base, of_tuned), rival ? "same" : "none")}});
  }
  return found;
}

}  // namespace shardtune::comparison
