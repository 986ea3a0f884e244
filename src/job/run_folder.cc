#include "job/run_folder.h"

#include "base/error.h"
#include "base/json.h"
#include "base/spelling.h"

namespace shardtune::job {
namespace {

constexpr int kFormatVersion = 1;
constexpr const char* kRunFile = "run.json";
constexpr std::array kResults = {"model", "adapter"};

std::string suggest_output(const fs::path& taken) {
  const std::string stem = (taken / "").parent_path();
  int number = 2;
  while (fs::exists(fmt::format("{}-{}", stem, number))) ++number;
  return "choose a new folder, as in " + shell_quote(fmt::format("output={}-{}", stem, number));
}

}  // namespace

void JsonLog::add(const Json& line) const {
  file_.append(line.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n");
}

RunFolder::RunFolder(fs::path path) : path_(std::move(path)) {
  if (fs::exists(path_) && !fs::is_directory(path_)) {
    throw InputError("output: {} is a file; {}", path_.string(), suggest_output(path_));
  }
  if (!holds_run(path_)) {
    for (const char* name : {kRecipeFile, kMetricsFile, kEvalFile, kEventsFile, kResults[0], kResults[1]}) {
      if (!fs::exists(path_ / name)) continue;
      throw InputError("output: a run would overwrite {}, which no run wrote; {}", (path_ / name).string(),
                       suggest_output(path_));
    }
    return;
  }

  const Json run = read_json_object(path_ / kRunFile);
  const Json version = run.value("shardtune_run_format", Json());
  if (version != kFormatVersion) {
    throw InputError("{}: the format version is {}, and this shardtune reads version {}; upgrade it, or {}",
                     (path_ / kRunFile).string(), version.dump(), kFormatVersion, suggest_output(path_));
  }
  // A run that never took a step has nothing to protect.
  const bool has_steps = fs::exists(path_ / kMetricsFile) && !fs::is_empty(path_ / kMetricsFile);
  if (!has_steps && !result()) return;
  earlier_recipe_ = recipe::read_recipe(path_ / kRecipeFile, {});
  earlier_data_digest_ = run.value("data_digest", "");
}

bool RunFolder::holds_run(const fs::path& path) {
  std::error_code unreadable;
  return fs::exists(path / kRunFile, unreadable);
}

std::optional<fs::path> RunFolder::result() const {
  for (const char* name : kResults) {
    if (fs::exists(path_ / name)) return path_ / name;
  }
  return std::nullopt;
}

void RunFolder::check_same_run(const recipe::Recipe& recipe, const std::string& data_digest) const {
  if (!earlier_recipe_) return;
  if (const std::optional<recipe::Difference> change = recipe::first_difference(*earlier_recipe_, recipe)) {
    throw InputError("{} holds a run with {}: {}, and this one has {}; {}", path_.string(), change->key, change->before,
                     change->after, suggest_output(path_));
  }
  if (data_digest != earlier_data_digest_) {
    throw InputError(
        "{} holds a run on other samples: the contents of data.train, data.validation, the template or the "
        "tokenizer have changed; {}",
        path_.string(), suggest_output(path_));
  }
}

void RunFolder::claim() {
  create_folder(path_);
  File lock(path_ / ".lock", File::Mode::kUpdate);
  if (!lock.try_lock())
    throw InputError("another run is writing to {}; wait for it, or {}", path_.string(), suggest_output(path_));
  // Another run may have come and gone since the folder was read.
  *this = RunFolder(path_);
  lock_ = std::move(lock);
}

void RunFolder::start(const recipe::Recipe& recipe, const std::string& data_digest) const {
  write_json_file(path_ / kRunFile, {{"shardtune_run_format", kFormatVersion}, {"data_digest", data_digest}});
  write_file_atomically(path_ / kRecipeFile, recipe::to_yaml(recipe));
  for (const char* name : {kMetricsFile, kEvalFile, kEventsFile}) write_file_atomically(path_ / name, "");
}

}  // namespace shardtune::job
