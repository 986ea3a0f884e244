#include "run/run_folder.h"

#include <charconv>
#include <chrono>
#include <cstring>
#include <random>
#include <ranges>
#include <thread>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "base/spelling.h"
#include "data/text_tools.h"
#include "eval/metrics.h"
#include "launch/rank_meeting.h"
#include "run/migration.h"
#include "run/start_folder.h"

namespace shardtune::run {
namespace {

constexpr const char* kRunVersionKey = "shardtune_run_format";
constexpr std::array kResults = {RunFolder::kModel, RunFolder::kAdapter};
constexpr const char* kProbePrefix = ".seen-";
// A network file system may take a moment to show another host's file.
constexpr auto kSharingPatience = std::chrono::seconds(3);
// The ranks of a run that was just killed hold its lock until the system has freed their memory.
constexpr auto kLockPatience = std::chrono::seconds(2);

void keep_lines_up_to(const fs::path& log, int64_t last_step) {
  const std::string kept = split_log(log, last_step).earlier;
  if (!fs::exists(log) || kept != read_file(log)) write_file_atomically(log, kept);
}

void record(const fs::path& run, const Fingerprint& fingerprint, const Json& state) {
  Json json = {{kRunVersionKey, kRunFormatVersion}};
  json.update(state);
  std::error_code deleted;
  if (const std::string start = fs::current_path(deleted); !deleted && data::is_utf8(start))
    json[kStartFolderKey] = start;
  json["fingerprint"] = fingerprint.to_json();
  write_json_file(run / RunFolder::kRunFile, json);
}

std::string file_of_step(int64_t step) { return fmt::format("step-{}.jsonl", step); }

void keep_step_files_up_to(const fs::path& run, int64_t last_step) {
  for (const char* folder : {RunFolder::kPredictions, RunFolder::kCompletions}) {
    std::error_code absent;
    const fs::directory_iterator files(run / folder, absent);
    for (const fs::path& file : std::vector<fs::path>(files, fs::directory_iterator())) {
      const std::string name = file.filename();
      int64_t step = 0;
      std::from_chars(name.data() + (name.find('-') + 1), name.data() + name.size(), step);
      if (step > last_step && name == file_of_step(step)) fs::remove(file);
    }
  }
}

bool appears(const fs::path& file) {
  const auto deadline = std::chrono::steady_clock::now() + kSharingPatience;
  std::error_code unreadable;
  while (!fs::exists(file, unreadable)) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    // Opening the folder makes NFS check what it has cached of it.
    const fs::directory_iterator refreshed(file.parent_path(), unreadable);
  }
  return true;
}

Fingerprint fingerprint_in(const Json& run, const std::string& file) {
  const Json version = run.value(kRunVersionKey, Json());
  return Fingerprint::from_json(run.value("fingerprint", Json()),
                                version.is_number_integer() ? version.get<int64_t>() : 0, file);
}

// What recipe.yaml holds.
recipe::Recipe recipe_to_keep(const planning::Plan& plan, const Fingerprint& fingerprint) {
  const auto is_left_open = [&](std::string_view key) {
    return is_chosen_anew_in_copy(key) && std::ranges::count(fingerprint.automatic, key) > 0;
  };
  recipe::Recipe kept = planning::as_recipe(plan);
  kept.checkpoint.new_samples = false;
  // A copy that turns on dropout must not be refused.
  if (plan.layout.share_prefixes) kept.train.share_prefixes.reset();
  // A copy that turns to Muon must get Muon's.
  if (kept.optimizer.name != optim::Optimizer::kMuon) {
    if (kept.optimizer.momentum == optim::OptimizerOptions().momentum_factor()) kept.optimizer.momentum.reset();
    if (!kept.optimizer.is_nesterov()) kept.optimizer.nesterov.reset();
  }
  if (is_left_open("data.default_system")) kept.data.default_system.clear();
  if (is_left_open("data.thinking")) kept.data.thinking.reset();
  if (is_left_open("lora.token_rows")) kept.lora.token_rows.clear();
  return kept;
}

}  // namespace

SplitLog split_log(const fs::path& file, int64_t step) {
  const std::string contents = fs::exists(file) ? read_file(file) : "";
  SplitLog log;
  for (const auto part : std::views::split(contents, '\n')) {
    const std::string_view line(part.begin(), part.end());
    const Json entry = Json::parse(line, nullptr, /*allow_exceptions=*/false);
    const Json own = entry.is_object() ? entry.value("step", Json(0)) : Json();
    if (!own.is_number() || entry.contains("result")) continue;
    log.last_step = own;
    (log.last_step <= step ? log.earlier : log.later).append(line).append("\n");
  }
  return log;
}

RunFolder::RunFolder(fs::path path) : path_(std::move(path)) { read(); }

void RunFolder::read() {
  earlier_.reset();
  if (fs::exists(path_) && !fs::is_directory(path_))
    throw InputError("output: {} is a file; {}", path_.string(), suggest_another());
  if (!holds_run(path_)) {
    if (fs::exists(path_ / "config.json") || fs::exists(path_ / model::kAdapterConfigFile)) {
      throw InputError("output: {} is a model's own folder; {}", path_.string(), suggest_another());
    }
    const std::string first_predictions = predictions_of("", 0);
    const std::string first_completions = completions_of("", 1);
    for (const char* name : {kRecipeFile, kMetricsFile, kEvalFile, kEventsFile, kMemoryFile, kUsageFile, kModel,
                             kAdapter, first_predictions.c_str(), first_completions.c_str()}) {
      if (!fs::exists(path_ / name)) continue;
      throw InputError("output: a run would overwrite {}, which no run wrote; {}", (path_ / name).string(),
                       suggest_another());
    }
    return;
  }

  const std::string file = path_ / kRunFile;
  const Json run = read_json_object(file);
  const Json version = run.value(kRunVersionKey, Json());
  if (!version.is_number_integer() || version < 1 || version > kRunFormatVersion) {
    throw InputError("{}: the format version is {}, and this shardtune reads up to version {}; upgrade it, or {}", file,
                     version.dump(), kRunFormatVersion, suggest_another());
  }
  finished_ = run.value("finished", Json()) == true;
  ended_early_ = run.contains("last_step");
  // A run that never took a step has nothing to protect.
  const bool has_steps = fs::exists(path_ / kMetricsFile) && !fs::is_empty(path_ / kMetricsFile);
  if (has_steps || result()) earlier_ = fingerprint_in(run, file);
  const Json step = run.value("result_step", Json());
  result_step_ = step.is_number_integer() ? step.get<int64_t>() : earlier_ ? earlier_->steps : 0;
}

bool RunFolder::ended_sooner_than(const recipe::EvalOptions& wanted) const {
  if (!ended_early_ || !earlier_) return false;
  const recipe::EvalOptions had =
      earlier_->recall({}, [](const std::string& key) { return key == "eval.best" || key == "eval.patience"; }).eval;
  return !wanted.patience || wanted.patience > had.patience || wanted.best_metric() != had.best_metric();
}

bool RunFolder::holds_run(const fs::path& path) {
  std::error_code unreadable;
  return fs::exists(path / kRunFile, unreadable);
}

Fingerprint RunFolder::read_fingerprint(const fs::path& path) {
  return fingerprint_in(read_json_object(path / kRunFile), path / kRunFile);
}

bool RunFolder::is_own_file(const std::string& name) {
  constexpr std::array<std::string_view, 9> kFiles = {kRunFile,    kRecipeFile,  kMetricsFile, kEvalFile, kEventsFile,
                                                      kMemoryFile, kProfileFile, kTraceFile,   kLockFile};
  return std::ranges::count(kFiles, name) > 0 || name == kUsageFile || name == kHostsFile || name == kTrackers ||
         name.starts_with(kProbePrefix) || name.starts_with(kTensorBoardPrefix);
}

bool RunFolder::is_predictions_file(const std::string& name) {
  return name.starts_with("step-") && name.ends_with(".jsonl");
}

std::string RunFolder::replica_name(int64_t index) { return fmt::format("{}{}", kReplicaPrefix, index); }

std::optional<fs::path> RunFolder::result() const {
  for (const char* name : kResults) {
    if (fs::exists(path_ / name)) return path_ / name;
  }
  return std::nullopt;
}

std::string RunFolder::suggest_another() const {
  const std::string stem = (path_ / "").parent_path();
  int number = 2;
  while (fs::exists(fmt::format("{}-{}", stem, number))) ++number;
  return "choose a new folder, as in " + shell_quote(fmt::format("output={}-{}", stem, number));
}

void RunFolder::claim() {
  if (lock_) return;
  create_folder(path_);
  File lock(path_ / kLockFile, File::Mode::kUpdate);
  const auto deadline = std::chrono::steady_clock::now() + kLockPatience;
  while (!lock.try_lock()) {
    if (std::chrono::steady_clock::now() > deadline) {
      throw InputError("another run is writing to {}; wait for it, or {}", path_.string(), suggest_another());
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  lock_ = std::move(lock);
  DIR* const folder = opendir(path_.c_str());
  if (folder == nullptr)
    throw InputError("cannot read {}: {}; {}", path_.string(), std::strerror(errno), suggest_another());
  claimed_.reset(folder, closedir);
  // Another run may have come and gone since the folder was read.
  read();
}

std::optional<fs::path> RunFolder::locate() const {
  if (!lock_) return path_;
  const fs::path held = fmt::format("/proc/self/fd/{}", dirfd(claimed_.get()));
  std::error_code gone;
  // A new lock file is another run's.
  const bool is_ours = !fs::exists(held / kLockFile, gone) ||
                       fs::equivalent(held / kLockFile, fmt::format("/proc/self/fd/{}", lock_->descriptor()), gone);
  if (!is_ours || !holds_run(held)) return std::nullopt;
  return fs::equivalent(held, path_, gone) ? path_ : fs::read_symlink(held);
}

void RunFolder::start(const planning::Plan& plan, const Fingerprint& fingerprint, int64_t step) const {
  record(path_, fingerprint, {{"finished", false}});
  write_file_atomically(path_ / kRecipeFile, recipe::to_yaml(recipe_to_keep(plan, fingerprint)));
  keep_lines_up_to(path_ / kMetricsFile, step);
  for (const char* log : {kEvalFile, kEventsFile, kMemoryFile, kUsageFile})
    keep_lines_up_to(path_ / log, step == 0 ? -1 : step);
  keep_step_files_up_to(path_, step == 0 ? -1 : step);
}

fs::path RunFolder::predictions_of(const fs::path& path, int64_t step) {
  return path / kPredictions / file_of_step(step);
}

fs::path RunFolder::completions_of(const fs::path& path, int64_t step) {
  return path / kCompletions / file_of_step(step);
}

void RunFolder::rewind_logs(const fs::path& path, int64_t step) {
  for (const char* log : {kMetricsFile, kEvalFile, kEventsFile, kMemoryFile, kUsageFile})
    keep_lines_up_to(path / log, step);
  keep_step_files_up_to(path, step);
}

void RunFolder::finish(const fs::path& path, const Fingerprint& fingerprint, int64_t result_step, int64_t last_step) {
  Json state = {{"finished", true}, {"result_step", result_step}};
  if (last_step < fingerprint.steps) state["last_step"] = last_step;
  record(path, fingerprint, state);
}

fs::path furthest_local_replica(const fs::path& output) {
  if (RunFolder::holds_run(output)) return output;
  fs::path furthest = output;
  std::optional<std::pair<int64_t, bool>> most;
  std::optional<checkpoint::Best> best;
  for (int i = 0; RunFolder::holds_run(output / RunFolder::replica_name(i)); ++i) {
    const RunFolder run(output / RunFolder::replica_name(i));
    const checkpoint::Directory checkpoints = RunFolder::checkpoints_of(run.path());
    const std::vector<int64_t> saved = checkpoints.steps();
    const int64_t last_saved = saved.empty() ? 0 : saved.back();
    const std::optional<Fingerprint>& trained = run.earlier();
    const bool is_finished = run.is_finished() && trained;
    const std::pair progress(is_finished ? trained->steps : last_saved, is_finished);
    // One that was down at the best validation has only a worse one.
    const std::optional<checkpoint::Best> own = checkpoint::Best::read(checkpoints.path());
    const bool is_better = own && (!best || eval::is_better(own->metric, own->value, best->value));
    if (progress < most || (progress == most && !is_better)) continue;
    best = own;
    most = progress;
    furthest = run.path();
  }
  if (most) log::info("{} holds the runs of replicas; using {}", output.string(), furthest.string());
  return furthest;
}

void check_shared_output(comm::Group& group, const fs::path& output) {
  // A new name, which neither an earlier run nor a host's cache can know.
  std::random_device random;
  const std::string name = fmt::format("{}{:08x}{:08x}", kProbePrefix, random(), random());
  if (group.rank() == 0) write_file_atomically(output / name, "");
  const fs::path file = output / group.broadcast(name);
  const bool seen = appears(file);
  // Once a rank has left, its launcher may kill rank 0 before that has tidied up.
  group.barrier();
  if (group.rank() == 0) fs::remove(file);
  launch::check_together(group, [&] {
    if (seen) return;
    throw InputError(
        "`output` is {} here, which is not the folder that rank 0 writes to, and checkpoints need one for all ranks; "
        "set `output` to an absolute path on a file system that all hosts share, or do without checkpoints "
        "(checkpoint.every=0)",
        fs::absolute(output).string());
  });
}

}  // namespace shardtune::run
