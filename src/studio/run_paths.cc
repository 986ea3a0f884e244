#include "studio/run_paths.h"

#include <algorithm>

#include "data/read/data_file.h"
#include "data/sources/path_pattern.h"
#include "hub/names.h"
#include "recipe/mix_entry.h"
#include "recipe/schema.h"
#include "run/start_folder.h"
#include "studio/settings.h"

namespace shardtune::studio {
namespace {

bool is_found(const fs::path& path) {
  return is_there(path) || (data::is_pattern(path.native()) && !data::matches_on_disk(path).empty());
}

bool is_on_hub(const std::string& key, const std::string& name, const fs::path& start, const Settings& resolved) {
  if (name.starts_with("hf://")) return true;
  if (key == "model" || key == "objective.teacher") {
    const auto revision = resolved.find(key == "model" ? "revision" : "objective.teacher_revision");
    return revision != resolved.end() && hub::is_commit_hash(revision->second);
  }
  const std::string id = name.substr(0, name.find('@'));
  return (key == "data.train" || key == "data.validation") && !is_there(start / name) && !data::type_of(name) &&
         id.find('/') != std::string::npos && hub::is_repo_id(id);
}

// The settings' paths, if they begin at `start`.
class Reading {
 public:
  Reading(const fs::path& start, const Settings& resolved) : start_(fs::weakly_canonical(start)), resolved_(resolved) {
    recipe::Recipe recipe;
    Words keys;
    for (const std::string_view name : kPathKeys) {
      const auto given = resolved.find(std::string(name));
      if (given != resolved.end() && !given->second.empty() && relocate(*recipe::find_key(name), given->second, recipe))
        keys.push_back(given->first);
    }
    if (keys.empty()) return;
    for (const recipe::KeyValue& entry : recipe::key_values(recipe)) {
      if (std::ranges::count(keys, entry.key) > 0) changed_[entry.key] = entry.value;
    }
  }

  const Settings& changed() const { return changed_; }
  const std::string& missing() const { return missing_; }  // The first input that is not there, with its key.

 private:
  // Returns whether the value changes.
  bool relocate(const recipe::Key& key, const std::string& value, recipe::Recipe& recipe) {
    recipe::assign(recipe, key.name + "=" + value);
    recipe::Setting setting = key.get(recipe);
    const recipe::Setting before = setting;
    if (auto* const one = std::get_if<std::string>(&setting)) *one = relocated_item(key, *one);
    if (auto* const several = std::get_if<Words>(&setting)) {
      for (std::string& item : *several) item = relocated_item(key, item);
    }
    key.set(recipe, setting);
    return setting != before;
  }

  std::string relocated_item(const recipe::Key& key, const std::string& item) {
    if (!key.takes_mix || !recipe::is_mix_entry(item)) return relocated(key, item);
    std::string path;
    const std::string whole = recipe::read_mix_entry(item, path).text;
    // An entry opens with its path, so it is that of the path alone but for the closing brace.
    std::string opening = recipe::mix_entry_text(relocated(key, path), {}, item);
    opening.pop_back();
    return opening + whole.substr(recipe::mix_entry_text(path, {}, item).size() - 1);
  }

  std::string relocated(const recipe::Key& key, const std::string& name) {
    const bool is_word = name.empty() || std::ranges::count(key.choices, name) > 0;
    if (is_word || name.starts_with('/') || is_on_hub(key.name, name, start_, resolved_)) return name;
    const fs::path whole = (start_ / name).lexically_normal();
    const bool is_input = key.name != "checkpoint.resume" && key.name != "parallel.offload_dir";
    if (is_input && missing_.empty() && !is_found(whole)) missing_ = fmt::format("{} ({})", name, key.name);
    const fs::path inside = whole.lexically_relative(fs::current_path());
    if (inside == fs::path(name).lexically_normal() && !name.starts_with("..")) return name;
    return *inside.begin() == ".." ? whole : inside;
  }

  fs::path start_;
  const Settings& resolved_;
  Settings changed_;
  std::string missing_;
};

RunPaths find_paths(const fs::path& folder, const Settings& resolved) {
  run::StartFolders starts = run::StartFolders::of(folder, resolved.contains("output") ? resolved.at("output") : "");
  // A guess is safe, since a run goes on only with the very samples and weights that it began with.
  starts.candidates.push_back(fs::current_path());
  std::string missing;
  for (const fs::path& start : starts.candidates) {
    const Reading reading(start, resolved);
    if (starts.is_certain || reading.missing().empty()) return {.changed = reading.changed()};
    if (missing.empty()) missing = reading.missing();
  }
  return {.obstacle = fmt::format("the studio cannot tell where its {} is; continue it with its own command, in the "
                                  "folder where it was begun",
                                  missing)};
}

}  // namespace

RunPaths RunPaths::of(const fs::path& folder, const Settings& resolved) {
  RunPaths paths;
  try {
    paths = find_paths(folder, resolved);
  } catch (const std::exception& error) {
    return {.obstacle = error.what()};  // The run can still be shown.
  }
  // Left to itself this is the output folder, wherever that is now.
  const auto offload = resolved.find("parallel.offload_dir");
  if (offload != resolved.end() && resolved.contains("output") && offload->second == resolved.at("output")) {
    paths.changed.erase(offload->first);
    if (offload->second != folder) paths.changed[offload->first] = folder;
  }
  return paths;
}

}  // namespace shardtune::studio
