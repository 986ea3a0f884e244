#include "run/past_run.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <set>

#include "base/json.h"
#include "base/log.h"
#include "base/quantity.h"
#include "checkpoint/directory.h"
#include "hub/names.h"
#include "hub/offline.h"
#include "launch/launcher.h"
#include "model/architecture.h"
#include "plan/objective_settings.h"
#include "recipe/schema.h"
#include "run/migration.h"
#include "run/model_digest.h"
#include "run/result_settings.h"
#include "run/result_tensors.h"
#include "run/run_folder.h"

namespace shardtune::run {
namespace {

bool is_checkpoint(const fs::path& path) {
  std::error_code unreadable;
  const bool is_model =
      fs::exists(path / "config.json", unreadable) || fs::exists(path / model::kAdapterConfigFile, unreadable);
  return !is_model && checkpoint::has_checkpoint_files(path);
}

fs::path normal(const fs::path& path) { return (fs::current_path() / path / "").lexically_normal().parent_path(); }

std::optional<checkpoint::Checkpoint> open_if_usable(const fs::path& folder) {
  if (!fs::exists(folder)) return std::nullopt;
  try {
    return checkpoint::Checkpoint::open(folder, launch::threads_per_rank(1));
  } catch (const checkpoint::Unusable& error) {
    log::warn("doing without {}, which is unusable ({})", folder.string(), error.what());
    return std::nullopt;
  }
}

// What the run's result would be if it ended now.
std::optional<checkpoint::Checkpoint> best_or_newest(const RunFolder& run) {
  checkpoint::Directory checkpoints = RunFolder::checkpoints_of(run.path());
  const std::optional<checkpoint::Best> best = checkpoint::Best::read(checkpoints.path());
  if (const std::optional<Fingerprint>& earlier = run.earlier();
      best && earlier && earlier->has("eval.best", best->metric)) {
    if (std::optional<checkpoint::Checkpoint> found = open_if_usable(checkpoints.best_folder())) return found;
  }
  return checkpoints.newest_usable(launch::threads_per_rank(1));
}

// The keys that say what a run's model is, and how it is prompted.
bool describes_model(const std::string& key) {
  static const std::set<std::string> keys = {"model",
                                             "revision",
                                             "output",
                                             "seed",
                                             "train.freeze",
                                             "train.from_scratch",
                                             "train.save_dtype",
                                             "objective.name",
                                             "objective.label_scale",
                                             "data.format",
                                             "data.label",
                                             "data.template",
                                             "data.added_tokens",
                                             "data.default_system",
                                             "data.thinking",
                                             "data.date",
                                             "data.system_start",
                                             "data.prompt_start",
                                             "data.answer_start",
                                             "data.eos_after",
                                             "data.prefix_space"};
  return key.starts_with("lora.") || keys.contains(key);
}

recipe::Recipe model_of(const Fingerprint& run, const StartFolders& starts) {
  const recipe::Recipe recalled = run.recall({}, describes_model);
  recipe::Recipe recipe = planning::with_task(
      recalled, planning::with_head({recalled.data, recalled.objective, recalled.tuning}, run.classes));
  if (!hub::is_commit_hash(recipe.revision)) recipe.model = starts.locate(recipe.model);
  recipe.lora.init = starts.locate(recipe.lora.init);
  const bool is_built_in =
      std::ranges::count(recipe::find_key("data.template")->choices, recipe.data.chat_template) > 0;
  if (!is_built_in) recipe.data.chat_template = starts.locate(recipe.data.chat_template);
  return recipe;
}

// For the few small files that describe a checkpoint.
struct TemporaryFolder {
  TemporaryFolder() : path(fs::temp_directory_path() / "shardtune-XXXXXX") {
    if (mkdtemp(path.data()) == nullptr) {
      throw RunError("cannot create {}: {}; set TMPDIR to a folder that you may write", path, std::strerror(errno));
    }
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  std::string path;
};

}  // namespace

TrainedWeights::TrainedWeights(const fs::path& checkpoint, const objective::ObjectiveOptions& objective)
    : state_(std::make_shared<checkpoint::SavedState>(checkpoint)), objective_(objective) {}

bool TrainedWeights::holds(const std::string& tensor) const { return state_->holds({tensor}); }

void TrainedWeights::read(const std::string& tensor, int64_t first_element, std::span<float> values) const {
  state_->read_weights({tensor}, first_element, ops::host_matrix(values));
  to_result_units(tensor, objective_, values);
}

exporting::StoredTensor TrainedWeights::tensor(const std::string& name, const std::vector<int64_t>& shape) const {
  const auto read = [weights = *this, name](int64_t first_byte, std::span<std::byte> bytes) {
    weights.read(name, first_byte / bytes_of(ops::DType::kF32),
                 {reinterpret_cast<float*>(bytes.data()), bytes.size() / sizeof(float)});
  };
  return {{name, weights::type_name(ops::DType::kF32), shape}, read, /*is_trained=*/true};
}

bool PastRun::is_at(const fs::path& path) { return RunFolder::holds_run(path) || is_checkpoint(path); }

PastRun::PastRun(const fs::path& path) {
  if (RunFolder::holds_run(path)) {
    const RunFolder run(path);
    if (!run.is_finished()) checkpoint_ = best_or_newest(run);
    if (checkpoint_) {
      log::warn("the run in {} has not finished; using its checkpoint of step {}", path.string(),
                checkpoint_->manifest.step);
    } else if (const std::optional<Fingerprint>& earlier = run.earlier(); earlier && run.result()) {
      result_ = run.result();
      fingerprint_ = *earlier;
      if (run.is_finished()) step_ = run.result_step();
      if (!run.is_finished())
        log::warn("the run in {} has not finished; using the result that it saved", path.string());
    } else {
      throw InputError("the run in {} has neither a result nor a checkpoint yet; train it further", path.string());
    }
  } else {
    checkpoint_ = checkpoint::Checkpoint::open(path, launch::threads_per_rank(1));
  }
  if (checkpoint_) {
    fingerprint_ = Fingerprint::from_json(Json::parse(checkpoint_->manifest.fingerprint), checkpoint_->manifest.version,
                                          checkpoint_->folder);
    step_ = checkpoint_->manifest.step;
  }
  const auto output = fingerprint_.settings.find("output");
  starts_ = StartFolders::of(checkpoint_ ? normal(checkpoint_->folder).parent_path().parent_path() : normal(path),
                             output == fingerprint_.settings.end() ? "." : output->second);
  recipe_ = model_of(fingerprint_, starts_);
  hub::vouch_for_cached(hub::Vouched::kModels);
}

recipe::Recipe PastRun::written_recipe() const {
  return migrate(recipe::read_recipe(result_.value_or("").parent_path() / RunFolder::kRecipeFile, {}), fingerprint_);
}

void PastRun::locate_inputs(recipe::Recipe& recipe) const {
  const auto locate = [&](std::string& path) {
    const std::string found = starts_.locate(path);
    if (found != (fs::current_path() / path).native()) path = found;
  };
  std::ranges::for_each(recipe.data.train, locate);
  std::ranges::for_each(recipe.data.validation, locate);
  if (!hub::is_commit_hash(recipe.objective.teacher_revision)) locate(recipe.objective.teacher);
  locate(recipe.objective.teacher_adapter);
}

bool PastRun::base_is_on_hub() const { return hub::is_commit_hash(recipe_.revision); }

std::string PastRun::summary() const {
  const bool is_partial = checkpoint_ || (step_ > 0 && step_ != fingerprint_.steps);
  return fmt::format("{}{} of {} samples, at a learning rate of {}", is_partial ? format_count(step_) + " of " : "",
                     counted(fingerprint_.steps, "step"), fingerprint_.settings.at("train.batch"),
                     fingerprint_.settings.at("optimizer.lr"));
}

recipe::Recipe PastRun::recipe_on(const fs::path& base) const {
  recipe::Recipe recipe = recipe_;
  recipe.model = base;
  recipe.revision = "main";
  return recipe;
}

bool PastRun::started_from(const fs::path& base) const {
  if (result_ && !fingerprint_.base.empty())
    return digest_of_model(base, /*with_weights=*/!recipe_.train.from_scratch) == fingerprint_.base;
  // The other digest covers the adapter that the run started from too.
  if (result_ && !recipe_.lora.init.empty() && !fs::exists(recipe_.lora.init)) {
    log::warn("{} is gone, so there is no telling whether {} is the run's base", recipe_.lora.init, base.string());
    return true;
  }
  const recipe::Recipe recipe = recipe_on(base);
  const planning::ModelSettings settings(recipe);
  const planning::ModelFiles files = planning::ModelFiles::open(settings, recipe, /*training=*/true);
  return fingerprint_.started_from(WeightsAtHand::of(settings, files, recipe.train.from_scratch));
}

bool PastRun::has_its_first_adapter() const {
  const std::string& init = recipe_.lora.init;
  const bool has_digest_of_adapter = !init.empty() && !fingerprint_.base.empty();
  return !has_digest_of_adapter || (fs::exists(init) && fingerprint_.model.ends_with(digest_of_adapter(init)));
}

void PastRun::check_base(const fs::path& base) const {
  if (!started_from(base)) {
    throw InputError(
        "{} is not the base that the run started from: its config.json or weights differ{}; name that base",
        base.string(), recipe_.lora.init.empty() ? "" : ", or lora.init has changed");
  }
  // A result has its own.
  if (result_ || fingerprint_.format.empty()) return;
  const recipe::Recipe recipe = recipe_on(base);
  if (digest(planning::load_format(planning::fetch_model_settings(recipe), recipe)) == fingerprint_.format) return;
  throw InputError("the tokenizer or chat template of {} is not the one that the run was trained with; restore it{}",
                   base.string(), recipe.data.chat_template == "auto" ? "" : ", and data.template");
}

exporting::Source PastRun::open_result() const {
  exporting::Source source = exporting::Source::open_model(result_.value_or(""));
  for (auto& [name, tensor] : source.tensors) tensor.is_trained = true;
  if (recipe_.train.save_dtype == recipe::SaveType::kFp32) return source;

  const checkpoint::Directory checkpoints = RunFolder::checkpoints_of(source.folder.parent_path());
  const bool is_best = checkpoint::Best::read(checkpoints.path()).value_or(checkpoint::Best()).step == step_;
  const std::optional<checkpoint::Checkpoint> master =
      step_ == 0 ? std::nullopt : open_if_usable(is_best ? checkpoints.best_folder() : checkpoints.folder_of(step_));
  if (!master) return source;
  const TrainedWeights trained(master->folder, recipe_.objective);
  const recipe::Recipe saved{.model = source.folder};
  const auto files = planning::ModelFiles::open(planning::ModelSettings(saved), saved, /*training=*/false);
  for (const unit::Parameter* parameter : frozen_in_result(files.architecture)) {
    if (!trained.holds(parameter->name)) continue;
    add_in_form(trained.tensor(parameter->name, parameter->shape), files.weights.form_in_result(*parameter),
                source.tensors);
  }
  for (const checkpoint::Manifest::Entry& file : master->manifest.files) source.identity += file.sha256;
  return source;
}

exporting::Source PastRun::open_checkpoint(const hub::ModelSource& base) const {
  if (!checkpoint_) report_bug("a checkpoint", std::source_location::current());
  const recipe::Recipe recipe = recipe_on(base.folder());
  const planning::ModelSettings settings(recipe);
  planning::ModelFiles files = planning::ModelFiles::open(settings, recipe, /*training=*/true);
  model::Architecture& model = files.architecture;
  model.config.head.scale = recipe.objective.label_unit();
  const auto described = std::make_shared<const TemporaryFolder>();
  write_result_settings({recipe, base, planning::load_format(settings.source, recipe), fingerprint_.base}, model,
                        ops::DType::kF32, described->path);

  exporting::Source source{.folder = described->path, .name = checkpoint_->folder, .keeps_folder = described};
  for (const checkpoint::Manifest::Entry& file : checkpoint_->manifest.files) source.identity += file.sha256;
  const TrainedWeights trained(checkpoint_->folder, recipe.objective);
  const bool is_adapter = model.adapter.has_value();
  source.tensors = result_tensors(std::move(files), [&](const unit::Parameter& parameter) {
    exporting::StoredTensor tensor = trained.tensor(parameter.name, parameter.shape);
    tensor.is_trained = !is_adapter;  // As in the adapter that the run would have saved.
    return tensor;
  });
  return source;
}

}  // namespace shardtune::run
