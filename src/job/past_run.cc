#include "job/past_run.h"

#include <cstdlib>
#include <cstring>

#include "base/json.h"
#include "base/log.h"
#include "base/quantity.h"
#include "checkpoint/saved_state.h"
#include "hub/names.h"
#include "job/launcher.h"
#include "job/objective_settings.h"
#include "job/result_settings.h"
#include "job/run_folder.h"

namespace shardtune::job {
namespace {

bool is_checkpoint(const fs::path& path) {
  std::error_code unreadable;
  const bool is_model =
      fs::exists(path / "config.json", unreadable) || fs::exists(path / model::kAdapterConfigFile, unreadable);
  return !is_model &&
         (fs::exists(path / "manifest.json", unreadable) || fs::exists(path / "rank-0.safetensors", unreadable));
}

fs::path normal(const fs::path& path) { return (fs::current_path() / path / "").lexically_normal().parent_path(); }

// A checkpoint's values, and a temporary folder for the few small files that describe them.
struct OpenCheckpoint {
  explicit OpenCheckpoint(const fs::path& folder)
      : state(folder), settings(fs::temp_directory_path() / "shardtune-XXXXXX") {
    if (mkdtemp(settings.data()) == nullptr) {
      throw RunError("cannot create {}: {}; set TMPDIR to a folder that you may write", settings, std::strerror(errno));
    }
  }
  OpenCheckpoint(const OpenCheckpoint&) = delete;
  OpenCheckpoint& operator=(const OpenCheckpoint&) = delete;
  ~OpenCheckpoint() {
    std::error_code ignored;
    fs::remove_all(settings, ignored);
  }

  checkpoint::SavedState state;
  std::string settings;
};

}  // namespace

bool PastRun::is_at(const fs::path& path) { return RunFolder::holds_run(path) || is_checkpoint(path); }

PastRun::PastRun(const fs::path& path) {
  const int threads = threads_per_rank(1);
  if (RunFolder::holds_run(path)) {
    const RunFolder run(path);
    if (!run.is_finished()) checkpoint_ = checkpoint::Shelf(path / RunFolder::kCheckpoints).newest_usable(threads);
    if (checkpoint_) {
      log::warn("the run in {} has not finished; using its checkpoint of step {}", path.string(),
                checkpoint_->manifest.step);
    } else if (const std::optional<Fingerprint>& earlier = run.earlier(); earlier && run.result()) {
      result_ = run.result();
      fingerprint_ = *earlier;
      if (!run.is_finished()) log::warn("the run in {} has gone on since it saved its result", path.string());
    } else {
      throw InputError("the run in {} has neither a result nor a checkpoint yet; train it further", path.string());
    }
  } else {
    checkpoint_ = checkpoint::Checkpoint::open(path, threads);
  }
  if (checkpoint_)
    fingerprint_ = Fingerprint::from_json(Json::parse(checkpoint_->manifest.fingerprint), checkpoint_->folder);
  read_recipe(checkpoint_ ? normal(checkpoint_->folder).parent_path().parent_path() : normal(path));
}

void PastRun::read_recipe(const fs::path& run_folder) {
  for (const auto& [key, value] : fingerprint_.settings) {
    if (key == "model" || key == "revision" || key == "output" || key == "data.template" || key.starts_with("lora.") ||
        key == "seed" || key == "data.added_tokens" || key == "data.eos_after" ||
        (key.starts_with("data.") && key.ends_with("_start")) || key == "train.freeze" || key == "objective.name" ||
        key == "train.from_scratch" || key == "train.save_dtype") {
      recipe::assign(recipe_, fmt::format("{}={}", key, value));
    }
  }
  set_head(recipe_, fingerprint_.classes);
  // The recipe's paths start where the run was started, which its own `output` leads back to.
  const fs::path output = (fs::path(recipe_.output.value_or(".")) / "").lexically_normal().parent_path();
  fs::path start = run_folder;
  for (auto part = output.begin(); part != output.end(); ++part) start = start.parent_path();
  const auto locate = [&](std::string& path) {
    std::error_code unreadable;
    if (output.is_relative() && !path.empty() && fs::exists(start / path, unreadable)) path = start / path;
  };
  if (!base_is_on_hub()) locate(recipe_.model);
  locate(recipe_.lora.init);
  if (recipe_.data.chat_template != "auto" && recipe_.data.chat_template != "none") locate(recipe_.data.chat_template);
}

bool PastRun::base_is_on_hub() const { return hub::is_commit_hash(recipe_.revision); }

std::string PastRun::summary() const {
  const auto setting = [&](const char* key) {
    return fingerprint_.settings.contains(key) ? fingerprint_.settings.at(key) : "?";
  };
  return fmt::format("{}{} of {} samples, at a learning rate of {}",
                     checkpoint_ ? format_count(checkpoint_->manifest.step) + " of " : "",
                     counted(fingerprint_.steps, "step"), setting("train.batch"), setting("optimizer.lr"));
}

recipe::Recipe PastRun::recipe_on(const fs::path& base) const {
  recipe::Recipe recipe = recipe_;
  recipe.model = base;
  recipe.revision = "main";
  return recipe;
}

void PastRun::check_base(const fs::path& base) const {
  // The run's digest covers the adapter that it started from too.
  if (result_ && !recipe_.lora.init.empty() && !fs::exists(recipe_.lora.init)) {
    return log::warn("{} is gone, so there is no telling whether {} is the run's base", recipe_.lora.init,
                     base.string());
  }
  const recipe::Recipe recipe = recipe_on(base);
  const ModelSettings settings(recipe);
  if (digest(settings, ModelFiles::open(settings, recipe, /*training=*/true)) == fingerprint_.model) return;
  throw InputError(
      "{} is not the base that the run started from: its config.json or weights differ{}; name that base{}",
      base.string(), recipe.lora.init.empty() ? "" : ", or lora.init has changed",
      result_ ? fmt::format(", or to merge onto this one anyway, name the adapter {}", result_->string()) : "");
}

exporting::Source PastRun::open_checkpoint(const hub::ModelSource& base) const {
  if (!checkpoint_) report_bug("a checkpoint", std::source_location::current());
  const recipe::Recipe recipe = recipe_on(base.folder());
  const ModelSettings settings(recipe);
  ModelFiles files = ModelFiles::open(settings, recipe, /*training=*/true);
  const model::Architecture& model = files.architecture;
  const auto opened = std::make_shared<const OpenCheckpoint>(checkpoint_->folder);
  write_result_settings({recipe, base, load_format(settings.source, recipe)}, model, ops::DType::kF32,
                        opened->settings);

  exporting::Source source{.folder = opened->settings, .name = checkpoint_->folder};
  for (const checkpoint::Manifest::Entry& file : checkpoint_->manifest.files) source.identity += file.sha256;
  for (const weights::TensorInfo& info : trained_tensors(model, ops::DType::kF32)) {
    const auto read = [opened, parameter = unit::Parameter{info.name}](int64_t first_byte, std::span<std::byte> bytes) {
      const ops::Matrix values =
          ops::host_matrix(std::span(reinterpret_cast<float*>(bytes.data()), bytes.size() / sizeof(float)));
      opened->state.read_weights(parameter, first_byte / bytes_of(values.type), values);
    };
    source.tensors[info.name] = {info, read};
  }
  const std::string embedding = model.units[model.embedding.front().unit].parameters.front().name;
  const std::string head = second_name(model, embedding);
  add_frozen_tensors(std::move(files), source.tensors);
  if (!head.empty()) {
    source.tensors[head] = source.tensors.at(embedding);
    source.tensors[head].info.name = head;
  }
  return source;
}

}  // namespace shardtune::job
