#include "infer/inference.h"

#include <algorithm>

#include "base/log.h"
#include "base/spelling.h"
#include "infer/lent_rewards.h"
#include "launch/device.h"
#include "launch/launcher.h"
#include "plan/automatic_settings.h"
#include "plan/planner.h"
#include "run/model_digest.h"
#include "run/past_run.h"
#include "run/run_folder.h"

namespace shardtune::infer {
namespace {

void check_overrides(std::span<const std::string> overrides, Use use) {
  std::vector<std::string_view> heeded = {"model=",
                                          "revision=",
                                          "seed=",
                                          "device=",
                                          "data.template=",
                                          "lora.quantize=",
                                          "train.precision=",
                                          "train.kernels=",
                                          "train.micro_batch_tokens=",
                                          "parallel.offload=",
                                          "parallel.hold_weights="};
  heeded.insert(heeded.end(),
                {"data.system_prompt=", "data.default_system=", "data.date=", "data.thinking=", "data.tools="});
  if (use == Use::kScore) heeded.insert(heeded.end(), {"data.", "objective.", "eval.", "train.share_prefixes="});
  if (use == Use::kAnswerRows) {
    heeded.insert(heeded.end(),
                  {"data.format=", "data.prompt", "data.answer=", "data.label=", "data.system=", "data.parent=",
                   "data.id=", "data.rename=", "data.replace=", "data.empty_cells=", "data.encoding=",
                   "data.delimiter=", "data.sheet=", "data.line_breaks=", "data.split=", "data.subset="});
  }
  for (const std::string& given : overrides) {
    const auto is_heeded = [&](std::string_view start) { return given.starts_with(start); };
    const bool is_for_training = given.starts_with("eval.best=") || given.starts_with("eval.patience=") ||
                                 given.starts_with("objective.label_scale=");
    if (std::ranges::any_of(heeded, is_heeded) && !is_for_training) continue;
    log::warn("{} has no effect on {}", given, use == Use::kScore ? "eval" : "generate, chat or serve");
  }
}

void check_words(const std::string& model, std::span<const std::string> overrides, Use use) {
  if (model.starts_with("model="))
    throw InputError("write the model by itself here: {}", model.substr(model.find('=') + 1));
  for (const std::string& word : overrides) {
    if (word.find('=') != std::string::npos) continue;
    throw InputError("\"{}\" is not key=value; did you mean {}?", word,
                     (use == Use::kScore ? "data.validation=" : "--prompt ") + shell_quote(word));
  }
}

ModelInUse result_of(const run::PastRun& run, const fs::path& result) {
  const recipe::Recipe trained = run.written_recipe();
  ModelInUse found{
      .recipe = {.model = result, .seed = trained.seed, .data = trained.data, .objective = trained.objective},
      .run = result.parent_path(),
      .run_data_digest = run.fingerprint().data};
  // The result carries the template, wherever its file has gone since.
  found.recipe.data.chat_template = "auto";
  return found;
}

ModelInUse checkpoint_of(const run::PastRun& run) {
  const auto describes_task = [](const std::string& key) {
    return (key.starts_with("data.") && key != "data.template") || key.starts_with("objective.");
  };
  ModelInUse found{.recipe = run.fingerprint().recall(run.recipe(), describes_task),
                   .run = run.checkpoint_folder(),
                   .trained = run::TrainedWeights(run.checkpoint_folder(), run.recipe().objective),
                   .run_data_digest = run.fingerprint().data};
  // As for the adapter that the run ends with.
  found.recipe.lora.quantize = model::LoraOptions::Quantize::kNone;
  return found;
}

data::DataOptions without_columns(const recipe::Recipe& trained, std::span<const std::string> overrides) {
  const data::DataOptions& data = trained.data;
  recipe::Recipe bare{
      .data = {.validation = data.validation_split.empty() ? data.validation : std::vector<std::string>(),
               .validation_mix = data.validation_split.empty() ? data.validation_mix : std::vector<data::MixEntry>(),
               .replace = data.replace,
               .system_prompt = data.system_prompt,
               .default_system = data.default_system,
               .date = data.date,
               .tools_as_text = data.tools_as_text,
               .train_on = data.train_on,
               .ignores_weights = data.ignores_weights,
               .max_length = data.max_length,
               .keeps_end = data.keeps_end,
               .skip_empty = data.skip_empty}};
  if (trained.objective.has_head()) bare.data.task = trained.data.task;
  for (const std::string& given : overrides) {
    if (given.starts_with("data.") || given.starts_with("objective.name=")) recipe::assign(bare, given);
  }
  return bare.data;
}

void check_base_is_there(const std::string& base, const std::string& of) {
  const bool is_path = base.starts_with('/') || base.starts_with('.');
  if (is_path ? fs::exists(base) : !base.empty()) return;
  throw InputError("the base model of {} is not at \"{}\"; say where it is with model=FOLDER", of, base);
}

hub::ModelSource fetch_base(const recipe::Recipe& recipe) {
  hub::ModelSource source = planning::fetch_model_settings(recipe);
  if (!recipe.train.from_scratch) source.fetch_weights();
  return source;
}

// The settings of most objectives are of no use with another, nor what goes with a run's teacher with another teacher.
void forget_replaced_objective(objective::ObjectiveOptions& objective, std::span<const std::string> overrides) {
  using objective::Loss;
  const auto shares_settings = [](Loss name) {
    return name != Loss::kGrpo && name != Loss::kDistill && name != Loss::kKto && name != Loss::kOrpo;
  };
  for (const std::string& given : overrides) {
    if (given.starts_with("objective.name=")) {
      recipe::Recipe asked;
      recipe::assign(asked, given);
      const Loss name = asked.objective.name;
      if (name != objective.name && !(shares_settings(name) && shares_settings(objective.name))) objective = {};
    }
    if (!given.starts_with("objective.teacher=")) continue;
    objective.teacher_revision = "main";
    objective.teacher_adapter.clear();
  }
}

// Of the keys that describe a model, only its base's place and quantisation are the user's to change.
recipe::Recipe overridden(const recipe::Recipe& start, std::span<const std::string> overrides, Use use) {
  recipe::Recipe recipe = recipe::read_recipe(std::nullopt, overrides, start);
  check_overrides(overrides, use);
  if (recipe.model != start.model && recipe.revision == start.revision) recipe.revision = "main";
  const model::LoraOptions::Quantize quantize = recipe.lora.quantize;
  recipe.lora = start.lora;
  recipe.lora.quantize = quantize;
  recipe.train.from_scratch = start.train.from_scratch;
  const bool has_random_frozen_weights = start.train.from_scratch && !start.tuning.freeze.empty();
  if (has_random_frozen_weights && recipe.seed != start.seed) {
    recipe.seed = start.seed;
    log::warn("seed stays {}, from which this checkpoint's frozen weights are drawn; export it to use another",
              start.seed);
  }
  if (use == Use::kScore) recipe.objective.rewards = rewards_to_score_with(start, recipe, overrides);
  recipe.eval.best.clear();
  recipe.objective.label_scale.reset();  // What is loaded is in the labels' own units.
  return recipe;
}

// Gives up the weights' copy in int8 if it would take more than half of the memory that is left for the texts' cache.
planning::EngineOptions within_memory(const model::Architecture& model, planning::EngineOptions options) {
  if (!options.store.keeps_packed) return options;
  const planning::Footprint footprint = planning::Footprint::of(model, options, {}, {}, 0);
  const int64_t held = footprint.host[static_cast<size_t>(ops::Purpose::kHeldWeights)];
  options.store.keeps_packed = footprint.peak_host_bytes() + held <= planning::usual_memory_limit(1);
  return options;
}

}  // namespace

ModelInUse find_model(const std::string& model, std::span<const std::string> overrides, Use use) {
  check_words(model, overrides, use);
  ModelInUse found{.recipe = {.model = model}};
  const fs::path folder = run::furthest_local_replica(model);
  std::optional<run::PastRun> past;
  if (run::PastRun::is_at(folder)) {
    const std::optional<fs::path>& result = past.emplace(folder).result();
    found = result ? result_of(*past, *result) : checkpoint_of(*past);
    past->locate_inputs(found.recipe);
    found.run_task = found.recipe.data.task;
    found.without_run_columns = without_columns(found.recipe, overrides);
  }

  recipe::Recipe start = found.recipe;
  if (use != Use::kScore) start.data.date.clear();
  forget_replaced_objective(start.objective, overrides);
  // The run's slice was of other rows.
  if (std::ranges::any_of(overrides, [](const std::string& word) { return word.starts_with("data.validation="); })) {
    start.data.validation_split.clear();
  }
  std::error_code unreadable;
  const bool is_adapter = fs::exists(fs::path(start.model) / model::kAdapterConfigFile, unreadable);
  if (is_adapter) {
    const model::AdapterBase base = model::AdapterBase::read(start.model);
    start.lora.init = std::exchange(start.model, base.name);
    if (!base.revision.empty()) start.revision = base.revision;
  }
  found.recipe = overridden(start, overrides, use);
  const std::string& base = found.recipe.model;
  if (is_adapter || found.trained) {
    check_base_is_there(base, found.trained ? model : start.lora.init);
    if (past) past->check_base(fetch_base(found.recipe).folder());
  } else if (base != start.model) {
    throw InputError("model={} names the base of an adapter, but {} is not an adapter; leave it out", base, model);
  }
  return found;
}

planning::EngineOptions inference_options(const recipe::Recipe& recipe, int64_t longest_sample) {
  launch::require_device(recipe.device);
  const planning::Layout layout = planning::Layout::of(recipe.train, {.offload = recipe.parallel.offload});
  planning::EngineOptions options =
      planning::engine_options(planning::resolve_arithmetic(recipe, /*training=*/false), layout, recipe.optimizer);
  constexpr int64_t kMostUseful = 65536;
  options.decoder.micro_batch_tokens =
      std::max(std::min(options.batching.micro_batch_tokens, kMostUseful), longest_sample);
  options.decoder.pass_tokens = options.decoder.micro_batch_tokens;
  // Here offload has no other purpose than not to hold them.
  const bool holds = recipe.parallel.hold_weights.value_or(layout.offload == shard::Offload::kNone);
  options.store.holds_round = holds;
  options.store.keeps_packed = holds && options.decoder.int8;
  return options;
}

InferenceModel::InferenceModel(const planning::ModelSettings& settings, const ModelInUse& model)
    : files_(planning::ModelFiles::open(settings, model.recipe, /*training=*/false)), trained_(model.trained) {
  if (settings.adapter_folder)
    run::check_adapter_base(*settings.adapter_folder, settings.source.folder(), settings.source.name());
  for (unit::Unit& unit : files_.architecture.units) {
    for (unit::Parameter& parameter : unit.parameters) {
      if (trained_ && trained_->holds(parameter.name)) parameter.stored = ops::DType::kF32;
    }
  }
}

void InferenceModel::run(const planning::EngineOptions& options,
                         const std::function<void(planning::Engine&, comm::Group&)>& work,
                         std::unique_ptr<objective::Objective> objective) const {
  launch::run_ranks({}, [&](comm::Group& group) {
    run_on(group, options, [&](planning::Engine& engine) { work(engine, group); }, std::move(objective));
  });
}

void InferenceModel::run_on(comm::Group& group, const planning::EngineOptions& options,
                            const std::function<void(planning::Engine&)>& work,
                            std::unique_ptr<objective::Objective> objective) const {
  const auto read = [this](const unit::Parameter& parameter, int64_t first, const ops::Matrix& values) {
    if (trained_ && trained_->holds(parameter.name))
      return trained_->read(parameter.name, first, std::span(values.row<float>(0), values.cols));
    files_.weights.read(parameter, first, values);
  };
  planning::Engine engine(files_.architecture, within_memory(files_.architecture, options), group,
                          planning::Engine::kReal, std::move(objective));
  engine.load(read);
  const auto check_files = [&] {
    if (const std::optional<fs::path> file = planning::overwritten_file(files_, options.second.get()))
      throw RunError("{} was overwritten while it was read; try again once it is complete", file->string());
  };
  check_files();
  work(engine);
  if (options.store.offload == shard::Offload::kDisk) check_files();
}

}  // namespace shardtune::infer
