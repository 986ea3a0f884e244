#pragma once

#include <optional>
#include <string>

#include "base/file.h"
#include "base/json_fwd.h"
#include "recipe/recipe.h"

namespace shardtune::job {

// A file of JSON lines, each of which is written out at once.
class JsonLog {
 public:
  explicit JsonLog(const fs::path& path) : file_(path, File::Mode::kUpdate) {}
  void add(const Json& line) const;

 private:
  File file_;
};

// A run's output folder.
class RunFolder {
 public:
  static constexpr const char* kRecipeFile = "recipe.yaml";
  static constexpr const char* kMetricsFile = "metrics.jsonl";
  static constexpr const char* kEvalFile = "eval.jsonl";
  static constexpr const char* kEventsFile = "events.jsonl";

  // Changes nothing on disk. Throws InputError if the folder holds something that a run would overwrite, and that no
  // run of this or an earlier version wrote.
  explicit RunFolder(fs::path path);

  static bool holds_run(const fs::path& path);

  const fs::path& path() const { return path_; }

  // The resolved recipe of the run that has trained here, if one has.
  const std::optional<recipe::Recipe>& earlier_recipe() const { return earlier_recipe_; }

  // Its model/ or adapter/, if it has finished.
  std::optional<fs::path> result() const;

  // Throws InputError, naming the key, if this run would give another result than the earlier one.
  void check_same_run(const recipe::Recipe& recipe, const std::string& data_digest) const;

  // Keeps other runs out for as long as this object or a forked copy lives.
  void claim();

  // Records the recipe, and empties the logs.
  void start(const recipe::Recipe& recipe, const std::string& data_digest) const;

 private:
  fs::path path_;
  std::optional<recipe::Recipe> earlier_recipe_;
  std::string earlier_data_digest_;
  std::optional<File> lock_;
};

}  // namespace shardtune::job
