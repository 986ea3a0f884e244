#include "comparison/logged_rewards.h"

#include <algorithm>
#include <fstream>
#include <iterator>

#include "base/json.h"
#include "run/run_folder.h"

namespace shardtune::comparison {
namespace {

int64_t count_lines(const fs::path& file) {
  std::ifstream text(file);
  return std::count(std::istreambuf_iterator<char>(text), {}, '\n');
}

// `indices` are in order.
std::vector<Json> lines_at(const fs::path& file, std::span<const int64_t> indices) {
  std::vector<Json> lines;
  std::ifstream text(file);
  int64_t index = 0;
  for (std::string line; lines.size() < indices.size() && std::getline(text, line); ++index) {
    if (index == indices[lines.size()]) lines.push_back(Json::parse(line, nullptr, /*allow_exceptions=*/false));
  }
  lines.resize(indices.size());
  return lines;
}

Attempt attempt_in(const Json& line) {
  const Json reward = line.value("reward", Json());
  return {.answer = line.value("answer", ""),
          .reward = reward.is_number() ? std::optional(reward.get<double>()) : std::nullopt};
}

}  // namespace

std::optional<LoggedRewards> LoggedRewards::read(const fs::path& folder, int64_t step, int64_t most_rows) {
  const fs::path first = run::RunFolder::predictions_of(folder, 0);
  const fs::path last = run::RunFolder::predictions_of(folder, step);
  LoggedRewards logged{.total = std::min(count_lines(first), count_lines(last))};
  if (logged.total == 0) return std::nullopt;
  const std::vector<int64_t> indices = spread_indices(logged.total, most_rows);
  const std::vector<Json> before = lines_at(first, indices);
  const std::vector<Json> after = lines_at(last, indices);
  for (size_t i = 0; i < indices.size(); ++i) {
    if (!before[i].contains("prompt") || !after[i].contains("prompt") ||
        before[i].at("prompt") != after[i].at("prompt"))
      return std::nullopt;
    logged.rows.all.push_back(
        {.index = indices[i], .prompt = after[i].value("prompt", ""), .expected = after[i].value("expected", "")});
    logged.base.push_back(attempt_in(before[i]));
    logged.tuned.push_back(attempt_in(after[i]));
  }
  return logged;
}

}  // namespace shardtune::comparison
