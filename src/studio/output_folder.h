#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <vector>

#include "base/file.h"
#include "run/run_folder.h"
#include "studio/line_log.h"
#include "studio/run_paths.h"

namespace shardtune::studio {

// The folders that `train` writes for a run: its own, or one for each local replica.
std::vector<fs::path> output_folders(const fs::path& run);

// Keeps up with one such folder, reading only what is new.
class OutputFolder {
 public:
  struct Tally {
    int64_t step = 0;
    double loss = NAN;
    double reward = NAN;  // Of the newest round of sampling.
    double seconds = 0;
    // Sums that fade, and so stand for the last twenty steps or so.
    double recent_steps = 0;
    double recent_tokens = 0;
    double recent_seconds = 0;
  };

  explicit OutputFolder(fs::path path) : path_(std::move(path)) {}

  // Throws InputError if the folder is damaged, or of a later version.
  void refresh();
  // Has the next refresh read the description, and look for the run's inputs, again.
  void forget_description() { is_settled_ = false; }

  const fs::path& path() const { return path_; }
  fs::path lock_file() const { return path_ / run::RunFolder::kLockFile; }
  const std::optional<run::Fingerprint>& fingerprint() const { return fingerprint_; }
  const RunPaths& paths() const { return paths_; }
  const std::optional<fs::path>& result() const { return result_; }  // Only of a run that has finished.
  bool is_finished() const { return is_finished_; }
  const Tally& tally() const { return tally_; }
  double validation_loss() const { return validation_loss_; }
  double validation_reward() const { return validation_reward_; }
  double began_at() const { return stamp_.value_or(0); }

  // Of the result or the newest checkpoint. 0 if there is neither.
  int64_t step_of_weights() const;
  bool ended_with_a_stop() const;

 private:
  void read_description();

  fs::path path_;
  std::optional<double> stamp_;
  bool is_settled_ = false;
  std::optional<run::Fingerprint> fingerprint_;
  RunPaths paths_;
  bool is_finished_ = false;
  std::optional<fs::path> result_;
  LineFollower metrics_;
  LineFollower evaluations_;
  Tally tally_;
  double validation_loss_ = NAN;
  double validation_reward_ = NAN;
};

}  // namespace shardtune::studio
