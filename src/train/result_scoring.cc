#include "train/result_scoring.h"

#include "eval/evaluator.h"
#include "infer/inference.h"
#include "infer/scoring.h"
#include "plan/engine.h"
#include "plan/objective_settings.h"
#include "plan/onednn_memory.h"

namespace shardtune::training {
namespace {

using ops::DType;

// On a GPU, fp32 would take many times as long as the validations before it.
DType scoring_type(const planning::EngineOptions& training) {
  return training.store.on_gpu ? training.decoder.compute : DType::kF32;
}

int64_t bytes_for(const model::Architecture& model, const planning::EngineOptions& options, int ranks) {
  comm::Imaginary group(ranks);
  const planning::Engine engine(model, options, group, planning::Engine::kImaginary);
  int64_t bytes = 0;
  for (const ops::Purpose purpose : ops::kPurposes) {
    bytes += engine.arena.bytes(purpose, ops::Place::kDevice);
    if (!options.store.on_gpu) bytes += engine.arena.bytes(purpose, ops::Place::kHost);
  }
  return bytes;
}

// The run's own layout, if the model then takes no more memory than training did. Otherwise it streams from its files.
planning::EngineOptions scoring_options(const PreparedRun& run, const model::Architecture& model, int ranks) {
  const planning::EngineOptions& training = run.plan.engine;
  planning::EngineOptions options = training;
  options.decoder.compute = options.store.compute = scoring_type(training);
  options.decoder.int8 = options.store.keeps_packed = false;
  options.decoder.trained_tokens = 0;
  options.store.gather_type.reset();
  if (options.second && !options.second->is_teacher()) options.second.reset();  // A reference is scored by itself.
  if (ranks != run.fingerprint.ranks) options.store.replicas = 1;
  // With AVX-512, fp32 goes to oneDNN, for which a run in bf16 may not have planned.
  const int64_t unplanned = planning::onednn_bytes(model, options, planning::kMostCompiledSizes) -
                            planning::onednn_bytes(run.files.architecture, training, planning::kMostCompiledSizes);
  const planning::Footprint& planned = run.footprint;
  const int64_t peak = training.store.on_gpu ? planned.peak_device_bytes() : planned.peak_host_bytes();
  const int64_t spare = std::max<int64_t>(run.plan.layout.memory_limit - peak, 0) - unplanned;
  // Generating would stream the weights for every token, so it may take all that the limit allows.
  const int64_t room = bytes_for(run.files.architecture, training, run.fingerprint.ranks) +
                       (planned.sampled_at_once > 0 ? spare : std::min<int64_t>(spare, 0));
  if (bytes_for(model, options, ranks) > room) options.store.holds_round = false;
  if (bytes_for(model, options, ranks) > room) {
    options.store.offload = shard::Offload::kDisk;
    options.store.reshard_after_forward = true;
  }
  return options;
}

infer::ModelInUse start_of(const PreparedRun& run) {
  infer::ModelInUse start{.recipe = planning::as_recipe(run.plan)};
  start.recipe.model = run.settings.source.folder();
  start.recipe.revision = "main";
  start.recipe.lora.quantize = model::LoraOptions::Quantize::kNone;
  return start;
}

infer::ModelInUse result_of(const PreparedRun& run, const fs::path& result) {
  infer::ModelInUse model{.recipe = {.model = result}};
  if (!run.files.architecture.adapter) return model;
  model.recipe.lora.init = std::exchange(model.recipe.model, run.settings.source.folder());
  return model;
}

eval::Report score_on(comm::Group& group, const PreparedRun& run, const data::Dataset& set, const fs::path& result,
                      const std::function<void()>& between_passes, reward::Rewards* rewards) {
  objective::ObjectiveOptions objective = run.plan.objective;
  objective.label_scale.reset();
  const infer::ModelInUse saved = result_of(run, result);
  const infer::InferenceModel scored(planning::ModelSettings(saved.recipe), saved);
  std::vector<unit::Sample> samples = planning::all_samples(set);
  if (objective.needs_reference() && !objective.samples() &&
      !planning::refers_to_base(objective, scored.architecture())) {
    const infer::ModelInUse start = start_of(run);
    const infer::InferenceModel reference(planning::ModelSettings(start.recipe), start);
    reference.run_on(group, scoring_options(run, reference.architecture(), group.size()),
                     [&](planning::Engine& engine) { infer::add_references(engine, samples, between_passes); });
  }
  const eval::Evaluator evaluator(set, run.plan.eval, objective, run.data.format, result, group.rank() == 0);
  eval::Report report;
  const auto score = [&](planning::Engine& engine) {
    report = evaluator.run({scored.architecture().config, engine.decoder, engine.stepper, *engine.kernels, group},
                           samples, between_passes, rewards);
  };
  scored.run_on(group, scoring_options(run, scored.architecture(), group.size()), score,
                objective::make_objective(objective, run.plan.tuning.head_outputs));
  return report;
}

}  // namespace

bool result_needs_own_score(const PreparedRun& run) {
  const planning::EngineOptions& training = run.plan.engine;
  const model::Architecture& model = run.files.architecture;
  const bool is_rounded = run.plan.save_type != DType::kF32;
  const bool has_quantised_base = model.adapter && model.adapter->quantised_base;
  const bool computes_otherwise = training.decoder.int8 || training.decoder.compute != scoring_type(training);
  const bool gathers_narrower =
      training.store.gather_type.value_or(shard::GatherType::kFp32) != shard::GatherType::kFp32;
  return is_rounded || has_quantised_base || computes_otherwise || gathers_narrower;
}

std::optional<std::string> obstacle_to_scoring(const PreparedRun& run) {
  std::string lost_base = fmt::format("the base in {} has changed or gone", run.settings.source.name());
  if (run.plan.second && run.overwritten()) return lost_base;
  const std::optional<model::Adapter>& adapter = run.files.architecture.adapter;
  if (!adapter && !run.plan.objective.needs_reference()) return std::nullopt;
  try {
    const infer::ModelInUse start = start_of(run);
    const planning::ModelSettings settings(start.recipe);
    const planning::ModelFiles files = planning::ModelFiles::open(settings, start.recipe, /*training=*/true);
    if (!run.fingerprint.started_from(run::WeightsAtHand::of(settings, files, run.plan.from_scratch))) return lost_base;
    if (!adapter || !adapter->quantised_base || !run.footprint.holds_round) return std::nullopt;
    const shard::StoreOptions store = scoring_options(run, files.architecture, run.fingerprint.ranks).store;
    if (store.offload == run.plan.engine.store.offload) return std::nullopt;
    return "the base fits in memory only in NF4, and would be read from disk for every token of the answers";
  } catch (const InputError&) {
    return lost_base;
  }
}

eval::Report score_result(const PreparedRun& run, const fs::path& result, comm::Group& group, bool all_see_it,
                          const std::function<void()>& between_passes, reward::Rewards* rewards) {
  const std::optional<data::Dataset>& set = run.data.validation;
  if (!set || (!all_see_it && group.rank() != 0)) return {};
  if (all_see_it) return score_on(group, run, *set, result, between_passes, rewards);
  comm::Alone alone;
  return score_on(alone, run, *set, result, [] {}, rewards);
}

}  // namespace shardtune::training
