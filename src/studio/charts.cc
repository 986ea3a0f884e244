#include "studio/charts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <span>

#include "base/json.h"
#include "base/quantity.h"
#include "run/run_folder.h"
#include "studio/lock_holders.h"
#include "studio/output_folder.h"

namespace shardtune::studio {
namespace {

using run::RunFolder;
using Step = Charts::Step;

constexpr size_t kFoldersKept = 32;
constexpr size_t kMostEvents = 1000;
constexpr int64_t kMostUsagePoints = 500;
constexpr std::array kObjectiveFigures = {
    "reward", "reward_std", "completion_tokens", "cut_off", "no_signal", "entropy", "kl", "clipped"};

std::vector<std::pair<std::string, float>> figures_in(std::string_view line) {
  std::vector<std::pair<std::string, float>> figures;
  for (const char* name : kObjectiveFigures) {
    if (const double value = number_in(line, name); !std::isnan(value)) figures.emplace_back(name, value);
  }
  // Names of the user's choosing, such as rewards/NAME, have a slash. Parsing every line would be slow.
  if (line.find('/') == std::string_view::npos) return figures;
  const Json values = Json::parse(line, nullptr, /*allow_exceptions=*/false);
  for (const auto& [name, value] : values.items()) {
    if (value.is_number() && name.find('/') != std::string::npos) figures.emplace_back(name, value.get<float>());
  }
  return figures;
}

// Each is over the steps that have it.
std::map<std::string, double> mean_figures(std::span<const Step> steps) {
  std::map<std::string, double> means;
  std::map<std::string, double> counts;
  for (const Step& step : steps) {
    for (const auto& [name, value] : step.figures) means[name] += (value - means[name]) / ++counts[name];
  }
  return means;
}

Json training_curves(std::span<const Step> steps, int64_t points) {
  // A power of two, so that the groups of a growing run stay as they are.
  const size_t group_size = std::bit_ceil(static_cast<size_t>(ceil_div(std::ssize(steps), points)));
  Json curves;
  for (const char* name : {"step", "loss", "loss_low", "loss_high", "lr", "grad_norm", "tokens_per_second"})
    curves[name] = Json::array();
  for (size_t first = 0; first < steps.size(); first += group_size) {
    const std::span<const Step> group = steps.subspan(first, std::min(group_size, steps.size() - first));
    const auto mean = [&](float Step::* member) {
      double sum = 0;
      for (const Step& step : group) sum += step.*member;
      return sum / static_cast<double>(group.size());
    };
    const auto [lowest, highest] = std::ranges::minmax_element(group, {}, &Step::loss);
    curves["step"].push_back(group.back().step);
    curves["loss"].push_back(mean(&Step::loss));
    curves["loss_low"].push_back(lowest->loss);
    curves["loss_high"].push_back(highest->loss);
    curves["lr"].push_back(mean(&Step::rate));
    curves["grad_norm"].push_back(mean(&Step::grad_norm));
    curves["tokens_per_second"].push_back(mean(&Step::tokens) / mean(&Step::seconds));
    for (const auto& [name, value] : mean_figures(group)) curves[name][first / group_size] = value;
  }
  for (Json& curve : curves) curve.get_ref<Json::array_t&>().resize(curves.at("step").size());
  return curves;
}

// Each number of the lines as a list, of at most `points` lines with the first and the last.
Json columns_of(const std::vector<Json>& lines, int64_t points, std::initializer_list<const char*> always) {
  Json columns;
  for (const char* name : always) columns[name] = Json::array();
  const int64_t count = std::min(std::ssize(lines), points);
  for (int64_t i = 0; i < count; ++i) {
    const Json& line = lines[count == 1 ? lines.size() - 1 : i * (std::ssize(lines) - 1) / (count - 1)];
    for (const auto& [name, value] : line.items()) {
      if (value.is_number()) columns[name][i] = value;
    }
  }
  for (Json& column : columns) column.get_ref<Json::array_t&>().resize(count);
  return columns;
}

}  // namespace

std::vector<Json> merged_log(const fs::path& run, const char* file) {
  std::map<double, Json> by_step;
  for (const fs::path& folder : output_folders(run)) {
    for_each_line(folder / file, [&](std::string_view line) {
      const double step = number_in(line, "step");
      if (std::isnan(step) || by_step.contains(step)) return;
      if (Json value = Json::parse(line, nullptr, /*allow_exceptions=*/false); value.is_object())
        by_step.emplace(step, std::move(value));
    });
  }
  std::vector<Json> lines;
  lines.reserve(by_step.size());
  for (auto& [step, line] : by_step) lines.push_back(std::move(line));
  return lines;
}

Json usage_of_ranks(const fs::path& run) {
  Json all = Json::array();
  const std::vector<fs::path> folders = output_folders(run);
  for (const fs::path& folder : folders) {
    std::vector<std::vector<Json>> ranks;  // The lines of each, with single numbers.
    for_each_line(folder / RunFolder::kUsageFile, [&](std::string_view text) {
      const Json line = Json::parse(text, nullptr, /*allow_exceptions=*/false);
      if (!line.is_object() || !line.contains("step") || !line.contains("peak_bytes")) return;
      ranks.resize(std::max(ranks.size(), line.at("peak_bytes").size()));
      for (size_t rank = 0; rank < line.at("peak_bytes").size(); ++rank) {
        Json& own = ranks[rank].emplace_back(Json{{"step", line.at("step")}});
        for (const auto& [name, values] : line.items()) {
          if (values.is_array() && rank < values.size()) own[name] = values[rank];
        }
      }
    });
    for (size_t rank = 0; rank < ranks.size(); ++rank) {
      Json& one = all.emplace_back(columns_of(ranks[rank], kMostUsagePoints, {"step", "peak_bytes"}));
      one["rank"] = rank;
      one["replica"] = folders.size() > 1 ? Json(folder.filename().string()) : Json();
    }
  }
  return {{"ranks", all}};
}

std::vector<Step> Charts::steps_in(const fs::path& folder) {
  const std::scoped_lock lock(mutex_);
  const auto known = std::ranges::find(recent_, folder, &Followed::folder);
  if (known == recent_.end()) recent_.push_front({folder});
  if (known != recent_.end()) recent_.splice(recent_.begin(), recent_, known);
  if (recent_.size() > kFoldersKept) recent_.pop_back();
  std::vector<Step>& steps = recent_.front().steps;
  recent_.front().lines.read_new(
      folder / RunFolder::kMetricsFile, [&] { steps.clear(); },
      [&](std::string_view line) {
        const auto field = [&](std::string_view name) { return static_cast<float>(number_in(line, name)); };
        const double step = number_in(line, "step");
        if (std::isnan(step)) return;
        steps.push_back({static_cast<int64_t>(step), field("loss"), field("lr"), field("grad_norm"), field("tokens"),
                         field("seconds"), figures_in(line)});
      });
  return steps;
}

Json Charts::metrics(const fs::path& run, int64_t points) {
  std::vector<Step> steps;
  for (const fs::path& folder : output_folders(run)) {
    std::vector<Step> both;
    std::ranges::set_union(steps, steps_in(folder), std::back_inserter(both), {}, &Step::step, &Step::step);
    steps = std::move(both);
  }
  // It has a line only when the peak grows.
  std::vector<Json> memory = merged_log(run, RunFolder::kMemoryFile);
  if (!memory.empty() && !steps.empty() && memory.back().at("step") < steps.back().step) {
    memory.push_back(memory.back());
    memory.back()["step"] = steps.back().step;
  }
  return {{"train", training_curves(steps, points)},
          {"validation", columns_of(merged_log(run, RunFolder::kEvalFile), points, {"step", "loss"})},
          {"memory", columns_of(memory, points, {"step", "peak_bytes", "planned_bytes"})}};
}

Json Charts::timeline(const fs::path& run) {
  Json replicas = Json::array();
  for (const fs::path& folder : output_folders(run)) {
    std::vector<std::array<int64_t, 2>> spans;
    for (const Step& step : steps_in(folder)) {
      if (spans.empty() || spans.back()[1] + 1 != step.step) spans.push_back({step.step, step.step});
      spans.back()[1] = step.step;
    }
    std::vector<Json> events = last_objects(folder / RunFolder::kEventsFile, 256 * kMostEvents);
    if (events.size() > kMostEvents) events.erase(events.begin(), events.end() - kMostEvents);
    for (Json& event : events) {
      if (!event.contains("reached")) continue;
      event["went_on_after"] = Json(event.at("step"));
      event["step"] = event.at("reached");
    }
    replicas.push_back({{"name", folder.filename().string()},
                        {"alive", is_locked(OutputFolder(folder).lock_file())},
                        {"spans", spans},
                        {"events", events}});
  }
  return {{"replicas", replicas}};
}

}  // namespace shardtune::studio
