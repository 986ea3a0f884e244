#include "run/start_folder.h"

#include <algorithm>

#include "base/json.h"
#include "data/sources/path_pattern.h"
#include "run/run_folder.h"

namespace shardtune::run {
namespace {

fs::path without_last_slash(const fs::path& path) { return (path / "").lexically_normal().parent_path(); }

fs::path recorded_start(const fs::path& run) {
  if (!RunFolder::holds_run(run)) return {};
  const Json state = Json::parse(read_file(run / RunFolder::kRunFile), nullptr, /*allow_exceptions=*/false);
  const Json folder = state.is_object() ? state.value(kStartFolderKey, Json()) : Json();
  return folder.is_string() ? folder.get<std::string>() : "";
}

// Walks back along `output`, which also holds for a run that has moved together with its inputs.
fs::path start_behind(const fs::path& run, const fs::path& output) {
  if (output.is_absolute() || std::ranges::find(output, "..") != output.end()) return {};
  fs::path start = without_last_slash(fs::absolute(run));
  for (const fs::path& part : output) {
    if (part != ".") start = start.parent_path();
  }
  return start;
}

}  // namespace

StartFolders StartFolders::of(const fs::path& run, const fs::path& output) {
  const fs::path recorded = recorded_start(run);
  std::error_code absent;
  StartFolders found{
      .candidates = {start_behind(run, without_last_slash(output)), recorded},
      .is_certain = fs::is_directory(recorded, absent) && fs::equivalent(recorded / output, run, absent)};
  if (found.is_certain) std::ranges::reverse(found.candidates);
  // The record of a copy is that of its original, whose files it should not depend on.
  if (!found.is_certain && fs::exists(recorded / output, absent)) found.candidates.pop_back();
  std::erase(found.candidates, fs::path());
  return found;
}

std::string StartFolders::locate(const std::string& path) const {
  std::error_code unreadable;
  for (const fs::path& start : candidates) {
    const fs::path whole = start / path;
    const bool has_matches = data::is_pattern(path) && !data::matches_on_disk(whole).empty();
    if (!path.empty() && (has_matches || fs::exists(whole, unreadable))) return whole;
  }
  return path;
}

}  // namespace shardtune::run
