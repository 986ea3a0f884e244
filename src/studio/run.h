#pragma once

#include <deque>
#include <mutex>
#include <string>

#include "base/json_fwd.h"
#include "studio/output_folder.h"
#include "studio/program.h"
#include "studio/run_record.h"
#include "studio/settings.h"
#include "studio/task.h"

namespace shardtune::studio {

enum class RunStatus : uint8_t { kQueued, kStarting, kRunning, kStopping, kStopped, kFailed, kFinished };

// A run at one moment.
struct RunState {
  bool is_alive() const {
    return status == RunStatus::kStarting || status == RunStatus::kRunning || status == RunStatus::kStopping;
  }
  // As resolved, or else as given, or else empty.
  std::string setting(const std::string& key) const;
  bool is_lora() const;
  bool can_chat() const;
  Json summary() const;

  std::string id;
  fs::path path;
  RunRecord record;
  RunStatus status = RunStatus::kFailed;
  std::string error;
  ErrorCode error_code;
  std::string activity;
  std::optional<int64_t> queue_position;

  // Of the replica that is furthest on:
  fs::path folder;
  Settings resolved;  // With its paths as they read from the workspace.
  RunPaths paths;
  std::optional<int64_t> steps;
  OutputFolder::Tally tally;
  double validation_loss = NAN;
  double validation_reward = NAN;
  std::optional<fs::path> result;
  int64_t step_of_weights = 0;
};

// A run's folder, and the process that may be training in it, whoever started that. Safe for several threads.
class Run {
 public:
  explicit Run(fs::path path);

  const std::string& id() const { return id_; }
  const fs::path& path() const { return path_; }
  const Task& training() const { return training_; }

  RunState state();

  // These throw Refusal if the run is in no state for it.
  void enqueue(const Workspace& workspace);
  void start(const Program& program, const Workspace& workspace);
  void stop(bool by_force);
  void kill_replica(size_t index);
  void rename(const std::string& name);

 private:
  RunState look();
  RunState look_afresh();
  void read_folders(RunState& state);
  void judge(RunState& state, bool is_alive);
  std::string failure_of(RunRecord::Wish wish) const;  // Of a run with neither a process nor a result.
  void save(RunRecord record, RunRecord::Wish wish) const;

  const fs::path path_;
  const std::string id_;
  const Task training_;
  std::mutex mutex_;
  std::deque<OutputFolder> folders_;
  bool is_stopping_ = false;
  std::string why_not_started_;
};

// What continues the run, after `shardtune`.
Words train_arguments(const RunState& run);

// The overrides without which a verb that loads the run's model may not fit.
Words options_to_load(const RunState& run);

// Throws a Refusal that says what the run is, and then `advice`.
[[noreturn]] void refuse_state(const RunState& run, std::string_view advice);

}  // namespace shardtune::studio
