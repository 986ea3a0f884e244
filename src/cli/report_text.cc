#include "cli/report_text.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/quantity.h"
#include "base/wrap.h"

namespace shardtune::cli {
namespace {

std::string on_one_line(const Json& value) {
  std::string text = value.is_string() ? value.get<std::string>() : fmt::format("{:.6g}", value.get<double>());
  std::ranges::replace(text, '\n', ' ');
  return text;
}

std::vector<Json> first_predictions(const eval::Report& report, int64_t count) {
  std::vector<Json> rows;
  for (int64_t i = 0; i < std::min(count, std::ssize(report.predictions)); ++i) {
    Json& row = rows.emplace_back();
    for (const char* key : {"expected", "answer", "reward", "chosen_reward", "rejected_reward"}) {
      if (report.predictions[i].contains(key)) row[key] = report.predictions[i].at(key);
    }
  }
  return rows;
}

}  // namespace

std::string report_as_json(const eval::Report& report, int64_t shown) {
  Json json = report.scores;
  json["trained_tokens"] = report.trained_tokens;
  for (const Json& row : first_predictions(report, shown)) json["answers"].push_back(row);
  return json.dump() + "\n";
}

std::string report_as_text(const eval::Report& report, int64_t shown) {
  std::string text;
  for (const Json& row : first_predictions(report, shown)) {
    std::vector<std::string> sides;
    for (const std::string side : {"chosen", "rejected"}) {
      const std::string key = side + "_reward";
      if (row.contains(key)) sides.push_back(fmt::format("{} {}", on_one_line(row.at(key)), side));
    }
    if (!sides.empty()) text += fmt::format(" rewards: {}\n", fmt::join(sides, ", "));
    if (!row.contains("answer")) continue;
    const Json& answer = row.at("answer");
    if (row.contains("reward")) {
      text += fmt::format("expected: {}\n  answer: {}\n  reward: {}\n\n", on_one_line(row.at("expected")),
                          on_one_line(answer), row.at("reward").is_null() ? "none" : on_one_line(row.at("reward")));
      continue;
    }
    const bool is_right = answer == row.at("expected") || std::ranges::count(row.value("accepted", Json()), answer) > 0;
    const bool has_verdict = !answer.is_number() && row.at("expected") != Json("");
    const char* const verdict = !has_verdict ? "  answer:" : is_right ? "   right:" : "   wrong:";
    text += fmt::format("expected: {}\n{} {}\n\n", on_one_line(row.at("expected")), verdict, on_one_line(answer));
  }

  eval::Report rest{.scores = report.scores};
  const auto take = [&](const char* name) {
    const double value = rest.scores.at(name);
    rest.scores.erase(name);
    return value;
  };
  if (rest.scores.contains("perplexity")) {
    const double loss = take("loss");
    text += fmt::format("loss {:.4f}, perplexity {:.3f}, over {}\n", loss, take("perplexity"),
                        counted(report.trained_tokens, "trained token"));
  }
  if (rest.scores.contains("exact_match")) {
    const auto answers = static_cast<double>(report.compared_answers);
    const double rate = take("exact_match");
    text += fmt::format("exact match {:.1f}% ({:.0f} of {:.0f})\n", 100 * rate, rate * answers, answers);
  }
  return rest.scores.empty() ? text : text + wrap_clauses(rest.summary()) + "\n";
}

}  // namespace shardtune::cli
