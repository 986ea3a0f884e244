#include "studio/output_folder.h"

#include "base/json.h"
#include "studio/workspace.h"

namespace shardtune::studio {
namespace {

using run::RunFolder;

constexpr double kFade = 0.95;

}  // namespace

std::vector<fs::path> output_folders(const fs::path& run) {
  std::vector<fs::path> replicas;
  const auto next = [&] { return run / RunFolder::replica_name(std::ssize(replicas)); };
  while (!RunFolder::holds_run(run) && is_there(next())) replicas.push_back(next());
  return replicas.empty() ? std::vector{run} : replicas;
}

void OutputFolder::refresh() {
  read_description();
  result_.reset();
  for (const char* name : {RunFolder::kModel, RunFolder::kAdapter}) {
    if (is_finished_ && is_there(path_ / name)) result_ = path_ / name;
  }
  metrics_.read_new(
      path_ / RunFolder::kMetricsFile, [&] { tally_ = {}; },
      [&](std::string_view line) {
        const double step = number_in(line, "step");
        const double seconds = number_in(line, "seconds");
        if (std::isnan(step + seconds)) return;
        const double reward = number_in(line, "reward");
        tally_ = {static_cast<int64_t>(step),
                  number_in(line, "loss"),
                  std::isnan(reward) ? tally_.reward : reward,
                  tally_.seconds + seconds,
                  kFade * tally_.recent_steps + 1,
                  kFade * tally_.recent_tokens + number_in(line, "tokens"),
                  kFade * tally_.recent_seconds + seconds};
      });
  evaluations_.read_new(
      path_ / RunFolder::kEvalFile, [&] { validation_loss_ = validation_reward_ = NAN; },
      [&](std::string_view line) {
        validation_loss_ = number_in(line, "loss");
        validation_reward_ = number_in(line, "reward");
      });
}

void OutputFolder::read_description() {
  const fs::path file = path_ / RunFolder::kRunFile;
  const std::optional<double> stamp = modified_at(file);
  if (stamp == stamp_ && is_settled_) return;
  stamp_ = stamp;
  is_settled_ = false;
  is_finished_ = false;
  fingerprint_.reset();
  if (!stamp) return;
  // Times are coarse, so a file that is new may be written again and keep its own.
  const bool is_old = std::abs(seconds_now() - *stamp) > 2;
  is_finished_ = RunFolder(path_).took_last_step();
  fingerprint_ = RunFolder::read_fingerprint(path_);
  paths_ = RunPaths::of(path_, fingerprint_->settings);
  is_settled_ = is_old;
}

int64_t OutputFolder::step_of_weights() const {
  if (result_ && fingerprint_) return fingerprint_->steps;
  const std::vector<int64_t> saved = RunFolder::checkpoints_of(path_).steps();
  return saved.empty() ? 0 : saved.back();
}

bool OutputFolder::ended_with_a_stop() const {
  const std::vector<Json> events = last_objects(path_ / RunFolder::kEventsFile, 512);
  return !events.empty() && events.back().value("event", Json()) == "stop";
}

}  // namespace shardtune::studio
