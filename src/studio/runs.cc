#include "studio/runs.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "run/run_folder.h"
#include "studio/own_files.h"

namespace shardtune::studio {
namespace {

constexpr size_t kLongestFolderName = 80;
// Scanning a large workspace may take no more than a part in this many of the time.
constexpr int kScanPause = 20;
constexpr std::string_view kDeleted = ".deleted-";

std::string folder_name(const std::string& name) {
  std::string plain;
  for (const unsigned char c : name.substr(0, kLongestFolderName)) {
    const bool stays = std::isalnum(c) != 0 || (!plain.empty() && (c == '.' || c == '_'));
    if (stays || (!plain.empty() && plain.back() != '-')) plain += stays ? static_cast<char>(c) : '-';
  }
  while (plain.ends_with('-') || plain.ends_with('.')) plain.pop_back();
  // Otherwise the folder of all runs would pass for one run with replicas.
  if (plain.starts_with(run::RunFolder::kReplicaPrefix)) plain.insert(0, "run-");
  return plain.empty() ? "run" : plain;
}

std::vector<RunState*> queue_among(std::vector<RunState>& states) {
  std::vector<RunState*> queue;
  for (RunState& state : states) {
    if (state.status == RunStatus::kQueued) queue.push_back(&state);
  }
  std::ranges::sort(queue, {}, [](const RunState* state) { return state->record.queued; });
  return queue;
}

// An adapter is of no use without its base. What else a run starts from, it needs until it has finished.
bool needs(const RunState& run, const fs::path& folder) {
  const auto is_inside = [&](const char* key) {
    std::error_code unreadable;
    const fs::path path = fs::weakly_canonical(fs::current_path() / run.setting(key), unreadable);
    const fs::path inside = path.lexically_relative(fs::canonical(folder));
    return !inside.empty() && *inside.begin() != "..";
  };
  if (run.status == RunStatus::kFinished) return run.is_lora() && is_inside("model");
  return std::ranges::any_of(
      std::array{"model", "lora.init", "checkpoint.resume", "objective.teacher", "objective.teacher_adapter"},
      is_inside);
}

}  // namespace

std::vector<std::shared_ptr<Run>> Runs::all(bool afresh) {
  const std::scoped_lock lock(mutex_);
  if (const Clock::time_point start = Clock::now(); afresh || start >= next_scan_) {
    for (const fs::path& path : workspace_.contents().runs) {
      if (!known_.contains(path)) known_[path] = std::make_shared<Run>(path);
    }
    next_scan_ = start + kScanPause * (Clock::now() - start);
  }
  std::erase_if(known_, [](const auto& entry) { return !holds_run(entry.first); });
  std::vector<std::shared_ptr<Run>> runs;
  runs.reserve(known_.size());
  for (const auto& [path, run] : known_) runs.push_back(run);
  return runs;
}

std::vector<RunState> Runs::states() {
  std::vector<RunState> states;
  for (const std::shared_ptr<Run>& run : all(/*afresh=*/false)) states.push_back(run->state());
  for (int64_t position = 0; RunState* state : queue_among(states)) {
    state->queue_position = ++position;
    has_queue_ = true;
  }
  std::ranges::stable_sort(states, std::greater(), [](const RunState& state) { return state.record.created; });
  return states;
}

std::shared_ptr<Run> Runs::find(const std::string& id) {
  for (const bool afresh : {false, true}) {
    for (const std::shared_ptr<Run>& run : all(afresh)) {
      if (run->id() == id) return run;
    }
  }
  throw Refusal(Status::kNotFound, fmt::format("there is no run with the id {}; it may have been deleted", id));
}

RunState Runs::state(const std::string& id) {
  RunState state = find(id)->state();
  if (state.status != RunStatus::kQueued) return state;
  for (RunState& other : states()) {
    if (other.id == id) return std::move(other);
  }
  return state;
}

void Runs::rename(const std::string& id, const std::string& name) {
  const auto held = hold();
  if (std::ranges::any_of(states(), [&](const RunState& run) { return run.id != id && run.record.name == name; }))
    throw Refusal(Status::kWrongState, fmt::format("another run is named {}; choose another name", name), "name");
  find(id)->rename(name);
}

void Runs::remove(const std::string& id) {
  const auto held = hold();
  const RunState run = find(id)->state();
  if (run.is_alive()) refuse_state(run, "stop it first");
  if (has_live_task(run.path)) refuse_state(run, "wait until it has been exported, pushed or used on a file");
  if (const std::vector<fs::path> foreign = foreign_files_in_run(run.path); !foreign.empty()) {
    throw Refusal(Status::kWrongState,
                  fmt::format("{} was not written by the run; move it away, or delete the folder by hand",
                              foreign.front().string()));
  }
  for (const RunState& other : states()) {
    if (other.id == id || !needs(other, run.path)) continue;
    throw Refusal(Status::kWrongState,
                  fmt::format("{} needs the weights of {}; delete that run first", other.record.name, run.record.name));
  }
  // A kill half way leaves nothing that looks like a run.
  const fs::path doomed = run.path.parent_path() / fmt::format("{}{}", kDeleted, id);
  fs::remove_all(doomed);
  fs::rename(run.path, doomed);
  fs::remove_all(doomed);
}

void Runs::finish_removals() {
  std::error_code absent;
  for (const fs::directory_entry& entry : fs::directory_iterator(Workspace::kRuns, absent)) {
    const bool is_doomed = entry.path().filename().native().starts_with(kDeleted) && !entry.is_symlink();
    try {
      if (is_doomed && foreign_files_in_run(entry).empty()) fs::remove_all(entry);
    } catch (const fs::filesystem_error& error) {
      log::warn("cannot remove {}: {}; delete it by hand", entry.path().string(), error.code().message());
    }
  }
}

std::vector<fs::path> Runs::place(std::vector<RunRecord>& records) {
  std::set<std::string> names;
  for (const RunState& state : states()) names.insert(state.record.name);
  std::vector<fs::path> folders;
  for (RunRecord& record : records) {
    const std::string wanted = record.name;
    for (int number = 2; !names.insert(record.name).second; ++number)
      record.name = fmt::format("{}-{}", wanted, number);
    const std::string stem = fs::path(Workspace::kRuns) / folder_name(record.name);
    fs::path folder = stem;
    for (int number = 2; fs::exists(fs::symlink_status(folder)) || std::ranges::count(folders, folder) > 0; ++number)
      folder = fmt::format("{}-{}", stem, number);
    folders.push_back(folder);
  }
  return folders;
}

std::vector<RunState> Runs::add(std::vector<RunRecord> records) {
  const auto held = hold();
  workspace_.require(Workspace::kRuns, "the folder for runs");
  const std::vector<fs::path> folders = place(records);
  for (size_t i = 0; i < records.size(); ++i) {
    records[i].wish = RunRecord::Wish::kWait;
    records[i].created = records[i].queued = seconds_now();
    records[i].write(folders[i]);
    const std::scoped_lock lock(mutex_);
    known_[folders[i]] = std::make_shared<Run>(folders[i]);
  }
  std::vector<RunState> added = states();
  std::erase_if(added, [&](const RunState& state) { return std::ranges::count(folders, state.path) == 0; });
  std::ranges::reverse(added);
  return added;
}

void Runs::advance_queue(const std::function<void()>& before_start) {
  const auto held = hold();
  // This is asked all the time, and should take nothing from the run that is under way.
  if (!has_queue_ || (awaited_ && awaited_->state().is_alive())) return;
  has_queue_ = false;
  std::vector<RunState> now = states();
  const std::vector<RunState*> queue = queue_among(now);
  const auto alive = std::ranges::find_if(now, &RunState::is_alive);
  awaited_ = alive == now.end() ? nullptr : find(alive->id);
  if (queue.empty() || awaited_) return;
  before_start();
  find(queue.front()->id)->start(program_, workspace_);
}

}  // namespace shardtune::studio
