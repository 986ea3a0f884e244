#include "studio/run_request.h"

#include <algorithm>

#include "base/error.h"
#include "data/text_tools.h"
#include "plan/plan.h"
#include "studio/http.h"

namespace shardtune::studio {
namespace {

constexpr size_t kMostRuns = 64;
constexpr size_t kLongestName = 200;

std::vector<RunRecord> varied(const std::vector<RunRecord>& runs, const std::string& key, const Json& values) {
  if (!values.is_array() || values.empty()) refuse_field(key, "a list of values in the grid");
  if (runs.size() * values.size() > kMostRuns)
    throw Refusal(Status::kBadInput, fmt::format("the grid makes over {} runs; give fewer values", kMostRuns), key);
  std::vector<RunRecord> all;
  for (const RunRecord& run : runs) {
    for (const Json& value : values) {
      RunRecord& one = all.emplace_back(run);
      one.settings[key] = setting_text(key, value);
      if (values.size() > 1) one.name += fmt::format(" {}={}", key.substr(key.find('.') + 1), one.settings[key]);
    }
  }
  return all;
}

}  // namespace

std::string checked_name(const std::string& given) {
  std::string name(data::trimmed(given));
  if (name.empty() || name.size() > kLongestName || std::ranges::any_of(name, [](unsigned char c) { return c < ' '; }))
    refuse_field("name", fmt::format("one line of up to {} characters", kLongestName));
  return name;
}

RunRequest::RunRequest(const Json& body, const Workspace& workspace) {
  refuse_other_fields(body, {"name", "settings", "grid", "nproc", "replicas"});
  std::string name = text_field(body, "name");
  const Json grid = object_field(body, "grid");
  try {
    name = data::is_blank(name) ? "" : checked_name(name);
    runs = {{.settings = settings_in(body),
             .nproc = integer_field(body, "nproc", 1, kMostRanks).value_or(1),
             .replicas = integer_field(body, "replicas", 1, kMostReplicas).value_or(1)}};
    for (const auto& [key, values] : grid.items()) runs = varied(runs, key, values);
  } catch (const Refusal& refusal) {
    faults.emplace(refusal.field(), refusal);
  }

  for (RunRecord& run : runs) {
    for (const auto& [key, advice] : {std::pair{"model", "name a model on the Hub, or a folder in the workspace"},
                                      {"data.train", "upload a file, or choose one"}}) {
      if (run.settings.contains(key) && !run.settings.at(key).empty()) continue;
      faults.emplace(key, Refusal(Status::kBadInput, fmt::format("{} is not set; {}", key, advice), key));
    }
    faults.merge(faults_in(run.settings, workspace));
    if (!faults.empty()) continue;
    try {
      const recipe::Recipe recipe = recipe::read_recipe(std::nullopt, overrides_of(run.settings));
      run.name.insert(0, name.empty() ? planning::output_folder(recipe).filename().string() : name);
    } catch (const InputError& error) {
      const std::string message = error.what();
      const auto is_named = [&](const auto& entry) { return message.find("'" + entry.first + "=") != message.npos; };
      const auto named = std::ranges::find_if(run.settings, is_named);
      const std::string key = named == run.settings.end() ? "settings" : named->first;
      faults.emplace(key, Refusal(Status::kBadInput, message, key));
    }
  }
  if (!faults.empty()) runs.clear();
}

}  // namespace shardtune::studio
