#include "studio/run.h"

#include <algorithm>
#include <array>
#include <csignal>

#include "base/error.h"
#include "crypto/sha256.h"
#include "recipe/write.h"
#include "run/run_folder.h"
#include "studio/http.h"
#include "studio/lock_holders.h"

namespace shardtune::studio {
namespace {

using Wish = RunRecord::Wish;
using enum RunStatus;

constexpr std::array kStatusNames = {"queued", "starting", "running", "stopping", "stopped", "failed", "finished"};

// Requests name runs by this, so no path of theirs is ever opened.
std::string id_of(const fs::path& path) {
  crypto::Sha256 hash;
  hash.add(path.native());
  return hash.finish().substr(0, 12);
}

std::string method_of(const RunState& run) {
  if (!run.is_lora()) return "All weights";
  const std::string rank = run.setting("lora.rank");
  const bool has_rank = !rank.empty() && rank != "0";
  return fmt::format("{}{}{}", run.setting("lora.quantize") == "nf4" ? "Q" : "",
                     run.setting("lora.dora") == "true" ? "DoRA" : "LoRA", has_rank ? " " + rank : "");
}

RunRecord record_for(const fs::path& path, const fs::path& folder) {
  const fs::path inside = path.lexically_relative(Workspace::kRuns);
  return {.name = *inside.begin() == ".." ? path : inside,
          .created = modified_at(folder / run::RunFolder::kLockFile).value_or(modified_at(path).value_or(0))};
}

// The studio's own runs were checked when they were made.
void check_paths(const RunState& run, const Workspace& workspace) {
  if (!run.record.settings.empty()) return;
  if (!run.paths.obstacle.empty()) refuse_state(run, run.paths.obstacle);
  Settings paths = run.resolved;
  std::erase_if(paths, [](const auto& entry) { return std::ranges::count(kPathKeys, entry.first) == 0; });
  if (run.step_of_weights > 0) paths.erase("checkpoint.resume");
  if (const auto faults = faults_in(paths, workspace); !faults.empty()) throw Refusal(faults.begin()->second);
}

}  // namespace

std::string RunState::setting(const std::string& key) const {
  const Settings& settings = resolved.empty() ? record.settings : resolved;
  return settings.contains(key) ? settings.at(key) : "";
}

bool RunState::is_lora() const {
  const std::string rank = setting("lora.rank");
  const std::string start = setting("lora.init");
  return (!rank.empty() && rank != "0") || (!start.empty() && start != "none");
}

bool RunState::can_chat() const {
  const std::string objective = setting("objective.name");
  return step_of_weights > 0 && objective != "classification" && objective != "regression";
}

Json RunState::summary() const {
  const auto or_null = [](const std::optional<int64_t>& value) { return value ? Json(*value) : Json(); };
  const bool has_time_left = status == kRunning && steps;
  const double steps_left = has_time_left ? static_cast<double>(std::max<int64_t>(*steps - tally.step, 0)) : NAN;
  // NaN is written as null.
  return {{"id", id},
          {"name", record.name},
          {"path", path.string()},
          {"status", kStatusNames[static_cast<size_t>(status)]},
          {"error", text_or_null(error)},
          {"error_code", text_or_null(error_code.name)},
          {"error_cause", text_or_null(error_code.cause)},
          {"activity", text_or_null(activity)},
          {"queue_position", or_null(queue_position)},
          {"origin", record.settings.empty() ? "command_line" : "studio"},
          {"created", record.created},
          {"model", setting("model")},
          {"data", setting("data.train")},
          {"method", method_of(*this)},
          {"objective", text_or_null(setting("objective.name"))},
          {"nproc", record.nproc},
          {"replicas", record.replicas},
          {"step", tally.step},
          {"steps", or_null(steps)},
          {"seconds", tally.seconds},
          {"seconds_left", steps_left * tally.recent_seconds / tally.recent_steps},
          {"loss", tally.loss},
          {"validation_loss", validation_loss},
          {"reward", tally.reward},
          {"validation_reward", validation_reward},
          {"tokens_per_second", tally.recent_tokens / tally.recent_seconds},
          {"has_weights", step_of_weights > 0},
          {"can_chat", can_chat()}};
}

Words train_arguments(const RunState& run) {
  if (!run.record.settings.empty()) {
    RunRecord record = run.record;
    if (run.step_of_weights > 0 && run.setting("checkpoint.resume") == "none")
      record.settings.erase("checkpoint.resume");
    // The command line may have made it longer since.
    for (const char* key : {"train.steps", "train.epochs"}) {
      if (run.resolved.contains(key) && run.resolved.at(key) != recipe::default_text(*recipe::find_key(key)))
        record.settings[key] = run.resolved.at(key);
    }
    return record.train_arguments(run.path);
  }
  // The ./ keeps a folder's name from being read as a flag.
  Words words = {"train", "./" / run.folder / run::RunFolder::kRecipeFile, "output=" + run.path.string()};
  Settings changed = run.paths.changed;
  // The run's own checkpoints come before one that it began from, which is now spelt otherwise.
  if (run.setting("checkpoint.resume") == "none" || (changed.contains("checkpoint.resume") && run.step_of_weights > 0))
    changed["checkpoint.resume"] = "auto";
  std::ranges::move(overrides_of(changed), std::back_inserter(words));
  std::ranges::move(launch_flags(run.record.nproc, run.record.replicas), std::back_inserter(words));
  if (run.folder == run.path) return words;
  words.insert(words.begin() + 3, {"fault_tolerance.lighthouse=none", "fault_tolerance.replica=auto"});
  if (run.record.replicas == 1) words.insert(words.end(), {"--local-replicas", "1"});
  return words;
}

Words options_to_load(const RunState& run) {
  Words words;
  if (run.setting("lora.quantize") == "nf4") words.emplace_back("lora.quantize=nf4");
  if (run.setting("parallel.offload") == "disk") words.emplace_back("parallel.offload=disk");
  return words;
}

void refuse_state(const RunState& run, std::string_view advice) {
  const char* const verb = run.status == kFailed || run.status == kFinished ? "has" : "is";
  throw Refusal(Status::kWrongState, fmt::format("{} {} {}; {}", run.record.name, verb,
                                                 kStatusNames[static_cast<size_t>(run.status)], advice));
}

Run::Run(fs::path path) : path_(std::move(path)), id_(id_of(path_)), training_(path_, "train") {}

RunState Run::state() {
  const std::scoped_lock lock(mutex_);
  return look();
}

RunState Run::look() {
  const std::vector<fs::path> paths = output_folders(path_);
  if (!std::ranges::equal(paths, folders_, {}, {}, &OutputFolder::path)) folders_ = {paths.begin(), paths.end()};
  // This comes first: a process that is gone has written all that it will.
  const bool is_alive = training_.is_alive() ||
                        std::ranges::any_of(folders_, [](const auto& folder) { return is_locked(folder.lock_file()); });
  RunState state{.id = id_, .path = path_, .record = record_for(path_, paths.front()), .folder = paths.front()};
  try {
    state.record = RunRecord::read(path_).value_or(state.record);
    read_folders(state);
    judge(state, is_alive);
  } catch (const std::exception& error) {
    state.status = is_alive ? kRunning : kFailed;
    state.error = error.what();
  }
  return state;
}

RunState Run::look_afresh() {
  for (OutputFolder& folder : folders_) folder.forget_description();
  return look();
}

void Run::read_folders(RunState& state) {
  for (OutputFolder& folder : folders_) folder.refresh();
  const OutputFolder& furthest = *std::ranges::max_element(
      folders_, {}, [](const auto& folder) { return std::pair(folder.result().has_value(), folder.tally().step); });
  state.folder = furthest.path();
  state.tally = furthest.tally();
  state.validation_loss = furthest.validation_loss();
  state.validation_reward = furthest.validation_reward();
  state.result = furthest.result();
  for (const OutputFolder& folder : folders_)
    state.step_of_weights = std::max(state.step_of_weights, folder.step_of_weights());
  const std::optional<run::Fingerprint>& fingerprint = furthest.fingerprint();
  if (!fingerprint) return;
  state.resolved = fingerprint->settings;
  state.paths = furthest.paths();
  for (const auto& [key, value] : state.paths.changed) state.resolved[key] = value;
  for (const std::string& key : fingerprint->automatic) {
    if (run::is_chosen_anew_in_copy(key)) state.resolved[key] = "auto";
  }
  state.steps = fingerprint->steps;
  if (!state.record.settings.empty()) return;
  state.record.nproc = fingerprint->ranks;
  state.record.replicas = std::ssize(folders_);
}

void Run::judge(RunState& state, bool is_alive) {
  is_stopping_ &= is_alive;
  if (is_alive) {
    why_not_started_.clear();
    // The studio died between starting it and noting that, or it was continued from the command line.
    if (!is_stopping_ && state.record.wish != Wish::kRun) save(state.record, Wish::kRun);
    const Json progress = training_.is_alive() ? training_.progress() : Json();
    const bool has_stepped = progress.is_object() && progress.at("label") == "train";
    const bool is_starting = training_.is_alive() && !has_stepped && training_.note() == state.tally.step;
    state.status = is_stopping_ ? kStopping : is_starting ? kStarting : kRunning;
    if (state.status != kStarting) return;
    state.activity = progress.is_object() && progress.at("fraction") < 1
                         ? fmt::format("{}: {}", text_field(progress, "label"), text_field(progress, "detail"))
                         : training_.last_message();
    return;
  }
  state.error = state.result ? "" : failure_of(state.record.wish);
  if (!state.error.empty() && state.error == training_.error()) state.error_code = training_.error_code();
  state.status = state.result                       ? kFinished
                 : !state.error.empty()             ? kFailed
                 : state.record.wish == Wish::kWait ? kQueued
                                                    : kStopped;
}

std::string Run::failure_of(Wish wish) const {
  if (!why_not_started_.empty() || wish == Wish::kWait) return why_not_started_;
  if (std::ranges::any_of(folders_, &OutputFolder::is_finished))
    return "it finished, but its result is no longer in its folder; put that back";
  const bool last_ran_here = modified_at(training_.log_file()).value_or(-1) >= folders_.front().began_at();
  std::string error = last_ran_here ? training_.error() : "";
  // Older logs have a stop as an error.
  if (error.starts_with(Task::kStopMark) || (error.empty() && last_ran_here && training_.was_stopped())) return "";
  // A stop that could not save is a failure too.
  if (!error.empty() || wish == Wish::kStop) return error;
  if (last_ran_here) return kVanished;
  if (std::ranges::any_of(folders_, &OutputFolder::ended_with_a_stop)) return "";
  return "it ended before its last step; the terminal that it ran in may say why";
}

void Run::save(RunRecord record, Wish wish) const {
  // One that cannot be read must not be replaced.
  RunRecord::read(path_);
  record.wish = wish;
  record.write(path_);
}

void Run::enqueue(const Workspace& workspace) {
  const std::scoped_lock lock(mutex_);
  RunState now = look_afresh();
  if (now.status != kStopped && now.status != kFailed) refuse_state(now, "only a stopped or failed run can be resumed");
  check_paths(now, workspace);
  now.record.queued = seconds_now();
  save(now.record, Wish::kWait);
  why_not_started_.clear();
}

void Run::start(const Program& program, const Workspace& workspace) {
  const std::scoped_lock lock(mutex_);
  const RunState now = look_afresh();
  if (now.is_alive() || now.status == kFinished) refuse_state(now, "there is nothing to start");
  RunRecord::read(path_);
  // In this order, a studio that dies in between leaves a run that is under way, not one that never started.
  try {
    check_paths(now, workspace);
    training_.start(program, train_arguments(now), now.tally.step);
  } catch (const std::exception& error) {
    why_not_started_ = error.what();  // So that the queue goes on.
    throw;
  }
  why_not_started_.clear();
  save(now.record, Wish::kRun);
}

void Run::stop(bool by_force) {
  const std::scoped_lock lock(mutex_);
  const RunState now = look();
  if (!now.is_alive() && now.status != kQueued) refuse_state(now, "there is nothing to stop");
  if (!by_force && now.status == kRunning && now.setting("checkpoint.every") == "0")
    refuse_state(now,
                 "with checkpoint.every=0 it saves nothing, so only a forced stop can end it, and its steps are lost");
  std::vector<pid_t> processes = first_holders(training_.lock_file());
  for (const OutputFolder& folder : folders_) {
    if (processes.empty())
      std::ranges::transform(first_holders(folder.lock_file()), std::back_inserter(processes), command_of);
  }
  if (processes.empty() && look().is_alive())
    refuse_state(now, "its process is another user's, or on another host; stop it there");
  for (const pid_t id : processes) kill(id, by_force ? SIGKILL : SIGTERM);
  is_stopping_ = true;
  save(now.record, Wish::kStop);
}

void Run::kill_replica(size_t index) {
  const std::scoped_lock lock(mutex_);
  const RunState now = look();
  if (now.record.replicas < 2 || index >= folders_.size())
    throw Refusal(Status::kNotFound, fmt::format("{} has no replica {} to spare", now.record.name, index));
  const std::vector<pid_t> processes = first_holders(folders_[index].lock_file());
  if (processes.empty())
    throw Refusal(Status::kWrongState, fmt::format("{}{} is not running", run::RunFolder::kReplicaPrefix, index));
  for (const pid_t id : processes) kill(id, SIGKILL);
}

void Run::rename(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  RunRecord record = look().record;
  record.name = name;
  save(record, record.wish);
}

}  // namespace shardtune::studio
