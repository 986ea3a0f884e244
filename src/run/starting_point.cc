#include "run/starting_point.h"

#include <algorithm>
#include <chrono>
#include <thread>

#include "base/json.h"
#include "base/log.h"
#include "base/near_path.h"
#include "base/spelling.h"
#include "base/wrap.h"
#include "data/sources/sources.h"
#include "data/text_tools.h"
#include "hub/names.h"
#include "hub/web_address.h"
#include "model/settings_file.h"
#include "recipe/assignment.h"
#include "run/run_folder.h"
#include "weights/model_index.h"

namespace shardtune::run {
namespace {

using recipe::Recipe;

// What a named model is to the new run.
struct Role {
  // In the run's folder: the copy of a checkpoint, and a record of which that was.
  const char* folder;
  const char* record;
  const char* doing;
  std::string_view model_key;
  std::string_view adapter_key;
};

constexpr Role kStartRole{"start", "start.json", "starting", "model", "lora.init"};
constexpr Role kTeacherRole{"teacher-copy", "teacher-copy.json", "learning", "objective.teacher",
                            "objective.teacher_adapter"};

bool is_present(const fs::path& path) {
  std::error_code unreadable;
  return !path.empty() && fs::exists(path, unreadable);
}

bool is_same_folder(const fs::path& first, const fs::path& second) {
  std::error_code absent;
  return fs::equivalent(first, second, absent);
}

fs::path whole_path(const fs::path& path) { return (fs::current_path() / path / "").lexically_normal().parent_path(); }

// From the current folder if it is inside, so that the recipe still holds once that has moved.
fs::path short_path(const fs::path& path) {
  const fs::path inside = path.lexically_relative(fs::current_path());
  return *inside.begin() == ".." ? path : inside;
}

// Some trainers leave the adapter beside its merged model.
bool is_adapter_folder(const fs::path& folder) {
  return !folder.empty() && is_present(folder / model::kAdapterConfigFile) &&
         !is_present(folder / weights::kSingleFile) && !is_present(folder / weights::kIndexFile);
}

bool holds_any_run(const fs::path& folder) {
  return RunFolder::holds_run(folder) || RunFolder::holds_run(folder / RunFolder::replica_name(0));
}

bool names_run(const std::string& name) { return !name.empty() && (holds_any_run(name) || PastRun::is_at(name)); }

// The run that a result or a checkpoint is part of, or else the folder itself.
fs::path run_around(const fs::path& named) {
  const fs::path folder = whole_path(named);
  const fs::path parent = folder.parent_path();
  if (parent.filename() == RunFolder::kCheckpoints) return parent.parent_path();
  return folder.filename() == RunFolder::kAdapter && RunFolder::holds_run(parent) ? parent : folder;
}

// What `model` or lora.init names, and the new run that starts from it.
class StartingPoint {
 public:
  StartingPoint(Recipe request, const Role& role, bool is_model, const CheckpointWriter& write)
      : request_(std::move(request)),
        role_(role),
        is_model_(is_model),
        named_(std::exchange(is_model ? request_.model : request_.lora.init, "")),
        write_(write) {}

  Recipe resolve(std::span<const std::string> overrides) && {
    if (request_.train.from_scratch)
      throw InputError("train.from_scratch would discard what {} has learnt; set it to false", named_);
    choose_output();
    const fs::path folder = find_weights();
    const bool is_adapter = folder.empty() ? earlier_run().trained_adapter() : is_adapter_folder(folder);
    if (is_adapter) {
      start_from_adapter(folder, overrides);
    } else {
      start_from_model(folder);
    }
    if (folder.empty()) describe_checkpoint();
    if (past_ && request_.data.default_system.empty() && past_->result())
      request_.data.default_system = data::escaped(past_->fingerprint().system_text_to_add);
    log::summary("{} from the {} of {}{}", role_.doing, is_adapter ? "adapter" : "model", named_,
                 is_adapter ? ", on " + request_.model : "");
    return std::move(request_);
  }

 private:
  fs::path output() const { return planning::output_folder(request_); }

  const PastRun& earlier_run() const {
    if (!past_) report_bug("a run behind a checkpoint", std::source_location::current());
    return *past_;
  }

  void choose_output() {
    const fs::path run = run_around(named_);
    if (!request_.output) {
      const bool is_checkpoint = whole_path(named_).parent_path().filename() == RunFolder::kCheckpoints;
      const std::string step = is_checkpoint ? "-" + whole_path(named_).filename().string() : "";
      request_.output = fmt::format("runs/{}{}-{}", run.filename().string(), step, data::short_name(request_.data));
    }
    if (!is_same_folder(output(), run) || !holds_any_run(run)) return;
    throw InputError("output: {} is the run that this one starts from; {}", output().string(),
                     RunFolder(output()).suggest_another());
  }

  // The folder of the model or adapter. Empty for a checkpoint that is not to be written.
  fs::path find_weights() {
    const fs::path record = output() / role_.record;
    const bool has_begun = holds_any_run(output());
    // By now the checkpoint may be gone, or its run may have a later one.
    if (has_begun && is_present(record) && copy_record().value("from", "") == whole_path(named_).string()) {
      if (has_moved_on()) {
        log::warn("{} has changed since the run in {} started from it; to start from it as it is now, {}", named_,
                  output().string(), RunFolder(output()).suggest_another());
      }
      return output() / role_.folder;
    }
    if (!is_present(named_))
      throw InputError("the checkpoint {} does not exist; {}", named_, near_path_or(named_, "name its run instead"));
    if (!names_run(named_)) return named_;
    const PastRun& past = past_.emplace(furthest_local_replica(named_));
    if (!is_model_ && !past.trained_adapter()) refuse_whole_model();
    if (past.result()) return *past.result();
    if (!write_) return {};
    copy_checkpoint(past, has_begun);
    return output() / role_.folder;
  }

  // Empty while the copy is unfinished.
  Json copy_record() const {
    Json record = Json::parse(read_file(output() / role_.record), nullptr, /*allow_exceptions=*/false);
    if (!record.is_object()) return Json::object();
    if (record.value("shardtune_start_format", 1) != 1)
      throw InputError("{} is newer than this shardtune; upgrade it", (output() / role_.record).string());
    return record;
  }

  static Json digests_of(const fs::path& checkpoint) {
    Json digests = Json::array();
    for (const checkpoint::Manifest::Entry& file : checkpoint::Manifest::read(checkpoint).files)
      digests.push_back(file.sha256);
    return digests;
  }

  // Whether what is named now has other weights than the copy.
  bool has_moved_on() const {
    if (!is_present(named_)) return false;
    try {
      const PastRun past(furthest_local_replica(named_));
      return past.result() || digests_of(past.checkpoint_folder()) != copy_record().value("sha256", Json());
    } catch (const InputError&) {
      return true;
    }
  }

  void copy_checkpoint(const PastRun& past, bool has_begun) const {
    const fs::path copy = output() / role_.folder;
    const RunFolder folder(output());
    if (request_.model == copy)
      throw InputError("`{}` and {} are both checkpoints; write one out with `shardtune export` first", role_.model_key,
                       role_.adapter_key);
    const bool has_record = is_present(output() / role_.record);
    if (!has_record && is_present(copy)) {
      throw InputError("output: a run would overwrite {}, which no run wrote; {}", copy.string(),
                       folder.suggest_another());
    }
    const Json digests = digests_of(past.checkpoint_folder());
    const auto is_copied = [&] { return copy_record().value("sha256", Json()) == digests && is_present(copy); };
    if (has_begun && !(has_record && is_copied())) {
      throw InputError("the run in {} did not start from {}; undo the change, or {}", output().string(),
                       past.checkpoint_folder().string(), folder.suggest_another());
    }
    create_folder(output());
    // Ranks that were started apart all come here.
    const File record(output() / role_.record, File::Mode::kUpdate);
    while (!record.try_lock()) std::this_thread::sleep_for(std::chrono::milliseconds(50));
    if (!is_copied()) {
      record.resize(0);
      fs::remove_all(copy);
      write_(past, is_model_ ? "" : request_.model, copy);
    }
    const Json wanted = {{"shardtune_start_format", 1}, {"from", whole_path(named_).string()}, {"sha256", digests}};
    if (copy_record() == wanted) return;
    const std::string text = wanted.dump() + "\n";
    record.write_at(0, std::as_bytes(std::span(text)));
    record.resize(std::ssize(text));
    record.sync();
  }

  [[noreturn]] void refuse_whole_model() const {
    if (&role_ == &kTeacherRole)
      throw InputError("{}: {} has no adapter; name it as {} instead", role_.adapter_key, named_, role_.model_key);
    throw InputError(
        "lora.init: {} trained all weights, so it has no adapter; write {}, with lora.rank=16 for a new one", named_,
        shell_quote("model=" + named_));
  }

  void start_from_model(const fs::path& folder) {
    if (!is_model_) refuse_whole_model();
    recipe::warn_of_idle_lora_keys(request_.lora);
    request_.model = folder.empty() ? earlier_run().recipe().model : folder.string();
    // The earlier run's recipe.yaml names its base's commit.
    if (folder.empty() || hub::is_commit_hash(request_.revision))
      request_.revision = folder.empty() ? earlier_run().recipe().revision : "main";
  }

  void start_from_adapter(const fs::path& folder, std::span<const std::string> overrides) {
    // The earlier run's recipe.yaml may name the adapter that it started from in turn.
    const std::string& other = request_.lora.init;
    const bool is_inherited = past_ && is_same_folder(other, past_->recipe().lora.init);
    if (!other.empty() && !is_inherited && !is_same_folder(run_around(other), run_around(named_))) {
      throw InputError("{} is an adapter, and {} names another; leave out one, or merge the first with {}", named_,
                       role_.adapter_key, export_command());
    }
    const int64_t rank = folder.empty() ? earlier_run().recipe().lora.rank
                                        : model::Settings(folder / model::kAdapterConfigFile).size("r", 8);
    const bool names_rank =
        std::ranges::any_of(overrides, [](const std::string& word) { return word.starts_with("lora.rank="); });
    if (request_.lora.rank != rank && (request_.lora.rank != 0 || names_rank)) {
      throw InputError(
          "lora.rank is {}, but {} has an adapter of rank {}; set lora.rank={} to train that further, or merge it with "
          "{} and start from model=FOLDER",
          request_.lora.rank, named_, rank, rank, export_command());
    }
    request_.lora.init = folder;
    find_base(folder);
  }

  std::string export_command() const { return fmt::format("`shardtune export {} FOLDER`", shell_quote(named_)); }

  void find_base(const fs::path& adapter) {
    model::AdapterBase base = adapter.empty() ? model::AdapterBase() : model::AdapterBase::read(adapter);
    // A run's own paths still hold if it has moved together with its base.
    if (past_ && (past_->base_is_on_hub() || is_present(past_->recipe().model) || adapter.empty()))
      base = {past_->recipe().model, past_->base_is_on_hub() ? past_->recipe().revision : ""};
    const bool is_given = !request_.model.empty() && request_.model != base.name;
    if (!is_given) {
      const bool may_be_on_hub = past_ ? past_->base_is_on_hub() : hub::is_repo_id(base.name);
      if (!may_be_on_hub && !is_present(base.name)) {
        throw InputError("the base model of {} is not at \"{}\"; say where it is with {} {}=FOLDER", named_, base.name,
                         shell_quote(fmt::format("{}={}", role_.adapter_key, named_)), role_.model_key);
      }
      request_.model = fs::path(base.name).is_absolute() ? short_path(base.name).string() : base.name;
      if (request_.revision == "main" && !base.revision.empty()) request_.revision = base.revision;
    }
    // Newer adapters record their base themselves, and are checked once its weights are open.
    if (!write_ || !past_ || is_present(adapter / model::kBaseDigestFile)) return;
    const hub::ModelSource source = planning::fetch_model_settings(request_);
    source.fetch_weights();
    past_->check_base(source.folder());
  }

  // What a result's own files would say.
  void describe_checkpoint() {
    const Recipe& trained = earlier_run().recipe();
    if (earlier_run().trained_adapter()) {
      const model::LoraOptions::Quantize quantize = request_.lora.quantize;
      request_.lora = trained.lora;
      request_.lora.quantize = quantize;
    }
    model::TuningOptions tuning = trained.tuning;
    std::ranges::copy(request_.tuning.added_tokens, std::back_inserter(tuning.added_tokens));
    tuning.freeze = request_.tuning.freeze;
    request_.tuning = tuning;
    data::DataOptions& data = request_.data;
    if (data.default_system.empty()) data.default_system = trained.data.default_system;
    if (!data.thinking) data.thinking = trained.data.thinking;
    if (data.chat_template != "auto") return;
    data.chat_template = trained.data.chat_template;
    data.markers = trained.data.markers;
  }

  Recipe request_;
  const Role& role_;
  bool is_model_;
  std::string named_;
  const CheckpointWriter& write_;
  std::optional<PastRun> past_;
};

// A checkpoint that its run has deleted since is still the name of the copy.
bool names_lost_checkpoint(const std::string& name) {
  return !name.empty() && whole_path(name).parent_path().filename() == RunFolder::kCheckpoints &&
         RunFolder::holds_run(run_around(name)) && !is_present(name);
}

Recipe resolve_names(Recipe request, const Role& role, std::span<const std::string> overrides,
                     const CheckpointWriter& write) {
  const hub::ModelName named = hub::without_web_address(request.model, request.revision);
  // A folder of the id's name would win over the bare id.
  if (named.name != request.model) request.model = (is_present(named.name) ? "hf://" : "") + named.name;
  request.revision = named.revision;
  const auto is_of_run = [](const std::string& name) { return names_run(name) || names_lost_checkpoint(name); };
  if (is_of_run(request.model) || is_adapter_folder(request.model))
    request = StartingPoint(std::move(request), role, /*is_model=*/true, write).resolve(overrides);
  const std::string init = request.lora.init;
  if (is_of_run(init) || (request.model.empty() && is_adapter_folder(init)))
    return StartingPoint(std::move(request), role, /*is_model=*/false, write).resolve(overrides);
  if (init.empty() || is_present(init)) return request;
  throw InputError("{}: the folder {} does not exist; {}", role.adapter_key, init,
                   near_path_or(init, "name a run, or a folder that holds a PEFT adapter"));
}

Recipe with_teacher(Recipe request, const CheckpointWriter& write) {
  objective::ObjectiveOptions& objective = request.objective;
  if (objective.name != objective::Loss::kDistill) return request;
  Recipe teacher{.model = objective.teacher,
                 .revision = objective.teacher_revision,
                 .output = planning::output_folder(request).string()};
  teacher.lora.init = objective.teacher_adapter;
  teacher = resolve_names(std::move(teacher), kTeacherRole, {}, write);
  objective.teacher = teacher.model;
  objective.teacher_revision = teacher.revision;
  objective.teacher_adapter = teacher.lora.init;
  return request;
}

}  // namespace

Recipe with_starting_point(Recipe request, std::span<const std::string> overrides, const CheckpointWriter& write) {
  return with_teacher(resolve_names(std::move(request), kStartRole, overrides, write), write);
}

Recipe with_lasting_teacher(Recipe request) {
  for (const std::string& name : {request.objective.teacher, request.objective.teacher_adapter}) {
    if (!names_run(name) || PastRun(furthest_local_replica(name)).result()) continue;
    throw InputError("objective.teacher: {0} is only a checkpoint; write it out with `shardtune export {0} FOLDER`",
                     shell_quote(name));
  }
  return with_teacher(std::move(request), nullptr);
}

}  // namespace shardtune::run
