#pragma once

#include <dirent.h>

#include <memory>
#include <optional>
#include <string>

#include "base/file.h"
#include "base/json_fwd.h"
#include "checkpoint/directory.h"
#include "comm/group.h"
#include "run/fingerprint.h"

// What a run leaves on disk, and what tells it from other runs. This file alone spells the names in a run's folder, and
// checkpoint/ those inside its checkpoint directory.
namespace shardtune::run {

// The lines of a log up to a step, and after it, without one that a kill cut short or that scores a result.
struct SplitLog {
  std::string earlier;
  std::string later;
  int64_t last_step = 0;
};
SplitLog split_log(const fs::path& file, int64_t step);

// A run's output folder.
class RunFolder {
 public:
  static constexpr const char* kRunFile = "run.json";
  static constexpr const char* kRecipeFile = "recipe.yaml";
  static constexpr const char* kMetricsFile = "metrics.jsonl";
  static constexpr const char* kEvalFile = "eval.jsonl";
  static constexpr const char* kEventsFile = "events.jsonl";
  static constexpr const char* kMemoryFile = "memory.jsonl";
  static constexpr const char* kUsageFile = "usage.jsonl";
  static constexpr const char* kProfileFile = "profile.json";
  static constexpr const char* kTraceFile = "trace.json";
  static constexpr std::string_view kTensorBoardPrefix = "events.out.tfevents.";
  static constexpr const char* kLockFile = ".lock";
  static constexpr const char* kHostsFile = ".hosts";
  static constexpr const char* kCheckpoints = "checkpoints";
  static constexpr const char* kPredictions = "predictions";
  static constexpr const char* kCompletions = "completions";
  static constexpr const char* kTrackers = "trackers";
  static constexpr const char* kModel = "model";
  static constexpr const char* kAdapter = "adapter";
  static constexpr const char* kReplicaPrefix = "replica-";  // Of the runs inside the output of --local-replicas.

  // Whether a run writes a file of this name into its folder, or into kPredictions and kCompletions.
  static bool is_own_file(const std::string& name);
  static bool is_predictions_file(const std::string& name);

  static checkpoint::Directory checkpoints_of(const fs::path& path) {
    return checkpoint::Directory(path / kCheckpoints);
  }
  static fs::path result_of(const fs::path& path, bool is_adapter) { return path / (is_adapter ? kAdapter : kModel); }
  static fs::path predictions_of(const fs::path& path, int64_t step);
  static fs::path completions_of(const fs::path& path, int64_t step);
  static std::string replica_name(int64_t index);

  // Changes nothing on disk. Throws InputError if the folder holds something that a run would overwrite or hide, and
  // that no run of this or an earlier version wrote.
  explicit RunFolder(fs::path path);

  static bool holds_run(const fs::path& path);

  // What its run.json records, even if the run has taken no step. Throws InputError.
  static Fingerprint read_fingerprint(const fs::path& path);

  const fs::path& path() const { return path_; }

  // The run that has trained here, if one has.
  const std::optional<Fingerprint>& earlier() const { return earlier_; }

  // Its model/ or adapter/. A run whose steps were raised keeps its old result until it has a new one.
  std::optional<fs::path> result() const;
  bool is_finished() const { return finished_ && result(); }
  bool took_last_step() const { return finished_; }  // Even if its result has been moved away.

  // Whether eval.patience ended it before its last step, and would now let it go on.
  bool ended_sooner_than(const recipe::EvalOptions& wanted) const;

  int64_t result_step() const { return result_step_; }  // Of a finished run.

  // "choose a new folder, as in output=..."
  std::string suggest_another() const;

  // Keeps other runs out for as long as this object or a forked copy lives, creating the folder if need be.
  void claim();

  // Where the claimed folder is now, as it may have been renamed. Nothing if it was deleted or emptied.
  std::optional<fs::path> locate() const;

  // Records the run, and drops what its logs and predictions hold from after `step`.
  void start(const planning::Plan& plan, const Fingerprint& fingerprint, int64_t step) const;

  // For a run that goes back to `step` while it runs. The logs must then be opened anew.
  static void rewind_logs(const fs::path& path, int64_t step);

  // Records that the run ended after `last_step`, with the weights after `result_step` as its result.
  static void finish(const fs::path& path, const Fingerprint& fingerprint, int64_t result_step, int64_t last_step);

 private:
  void read();

  fs::path path_;
  std::optional<Fingerprint> earlier_;
  bool finished_ = false;
  bool ended_early_ = false;
  int64_t result_step_ = 0;
  std::optional<File> lock_;
  std::shared_ptr<DIR> claimed_;
};

// If `output` is that of --local-replicas, the run in it that has got furthest. Otherwise `output` itself.
fs::path furthest_local_replica(const fs::path& output);

// Every rank calls it. Throws InputError on all unless `output` is one folder for them all.
void check_shared_output(comm::Group& group, const fs::path& output);

}  // namespace shardtune::run
