#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <string>

#include "base/file.h"
#include "base/json_fwd.h"
#include "base/progress.h"
#include "plan/footprint.h"
#include "run/tensorboard.h"

namespace shardtune::run {

// What a replica's logs hold from after its checkpoint, when it starts again. Starting drops that, as it may have to
// redo those steps. If it heals instead, they stand.
class LaterLines {
 public:
  LaterLines() = default;
  LaterLines(const fs::path& output, int64_t checkpoint_step);

  // Before the run has logged another step. The logs must then be opened anew.
  void put_back() const;
  void add_to(const TensorBoardFile& events) const;

 private:
  fs::path output_;
  std::string metrics_;
  std::string evaluations_;
  std::string events_;
  size_t bytes_of_earlier_events_ = 0;
};

// What a run shows and records as it goes. Each line is written out at once. Does nothing unless it `writes`, which
// only that of rank 0 does.
class RunLog {
 public:
  // The logs must hold nothing from after the step `done`.
  RunLog(bool writes, const fs::path& output, int64_t steps, int64_t done, const planning::Footprint& planned);

  void begin_steps(int64_t done);
  void sampled(int64_t step, const std::string& completions) const;  // Lines of JSON, or none.
  // What `stepped` takes, with the time so far. Any rank may ask, and add more fields.
  Json line_for(int64_t step, const step::Totals& totals, double rate) const;
  // These three return their line. The first brings its time up to date, unless it `is_late`: of a step that the ranks
  // before a restart committed.
  Json stepped(Json line, bool is_late = false);
  Json validated(int64_t step, const Json& scores, const std::string& summary) const;
  Json validated_result(int64_t step, const Json& scores, const std::string& summary) const;
  bool has_validated(int64_t step) const;

  // How many validations after `step` have a value for the metric.
  int64_t validations_since(int64_t step, const std::string& metric) const;

  // For a replica that heals before its first step; `jump_to` follows.
  void put_back(const LaterLines& lines) const;

  void moved_to(const fs::path& output) { output_ = output; }

  // Goes on after another step than the last, and drops the lines from after it.
  void jump_to(int64_t step);

  void event_with(const char* name, int64_t step, const Json& details) const;

  // `path` is empty for an event that has none.
  void event(const char* name, int64_t step, const fs::path& path = {}) const;
  // `traffic` is as `describe` gives it.
  void finished(int64_t last_step, const Json& traffic) const;
  static Json describe(const shard::Traffic& traffic);

  // So that after a crash the logs are not behind a checkpoint.
  void sync() const;

 private:
  using Clock = std::chrono::steady_clock;

  void open();
  void note_memory(int64_t step);
  static void add(const std::optional<File>& file, const Json& line);

  fs::path output_;
  std::optional<File> metrics_;
  std::optional<File> evaluations_;
  std::optional<File> events_;
  std::optional<File> memory_;
  std::optional<TensorBoardFile> tensorboard_;
  int64_t steps_;
  int64_t planned_bytes_;
  int64_t logged_peak_bytes_ = 0;
  std::optional<Progress> progress_;
  Clock::time_point last_line_;
  double recent_tokens_ = 0;
  double recent_seconds_ = 0;
};

}  // namespace shardtune::run
