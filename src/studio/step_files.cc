#include "studio/step_files.h"

#include <charconv>
#include <map>

#include "base/json.h"
#include "studio/http.h"
#include "studio/output_folder.h"

namespace shardtune::studio {
namespace {

// Gives the lines of the step's file, and returns `steps` and `step`.
Json read_step(const StepFiles& kind, const fs::path& run, std::optional<int64_t> step,
               const std::function<void(std::string_view)>& on_line) {
  std::map<int64_t, fs::path> files;
  for (const fs::path& output : output_folders(run)) {
    std::error_code absent;
    for (const auto& entry : fs::directory_iterator(output / kind.folder, absent)) {
      const fs::path& file = entry.path();
      const std::string name = file.filename();
      int64_t number = 0;
      std::from_chars(name.data() + (name.find('-') + 1), name.data() + name.size(), number);
      if (file == kind.file_of(output, number)) files[number] = file;
    }
  }
  if (step && !files.contains(*step))
    throw Refusal(Status::kNotFound, fmt::format("there are no {} of step {}", kind.folder, *step), "step");
  Json answer = {{"steps", Json::array()}, {"step", nullptr}};
  for (const auto& [each, file] : files) answer["steps"].push_back(each);
  if (files.empty()) return answer;
  answer["step"] = step.value_or(files.rbegin()->first);
  for_each_line(files.at(answer["step"]), on_line);
  return answer;
}

bool is_on(const StepPage& page, int64_t index) { return index >= page.offset && index < page.offset + page.limit; }

}  // namespace

std::vector<Json> StepFiles::rows(const fs::path& run, std::optional<int64_t> step) const {
  std::vector<Json> all;
  read_step(*this, run, step, [&](std::string_view line) { all.push_back(Json::parse(line)); });
  return all;
}

Json page_of_predictions(const fs::path& run, const StepPage& page) {
  Json rows = Json::array();
  int64_t total = 0;
  Json answer = read_step(kPredictionFiles, run, page.step, [&](std::string_view line) {
    if (is_on(page, total++)) rows.push_back(Json::parse(line));
  });
  answer["total"] = total;
  answer["rows"] = std::move(rows);
  return answer;
}

Json page_of_completions(const fs::path& run, const StepPage& page) {
  Json groups = Json::array();
  int64_t total = 0;
  double group = NAN;
  Json answer = read_step(kCompletionFiles, run, page.step, [&](std::string_view line) {
    const double before = std::exchange(group, number_in(line, "group"));
    const bool begins = group != before;  // A group's lines are adjacent.
    total += begins ? 1 : 0;
    if (!is_on(page, total - 1)) return;
    Json completion = Json::parse(line);
    if (begins) groups.push_back(Json::object());
    for (const char* name : {"group", "prompt", "expected"}) {
      groups.back()[name] = completion.value(name, Json());
      completion.erase(name);
    }
    groups.back()["completions"].push_back(std::move(completion));
  });
  answer["total"] = total;
  answer["groups"] = std::move(groups);
  return answer;
}

}  // namespace shardtune::studio
