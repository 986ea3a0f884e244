#include "train/result.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "base/log.h"
#include "eval/evaluator.h"
#include "export/rounding.h"
#include "infer/inference.h"
#include "infer/scoring.h"
#include "plan/engine.h"
#include "plan/objective_settings.h"
#include "run/result_settings.h"
#include "run/result_tensors.h"

namespace shardtune::training {
namespace {

using ops::DType;

constexpr int64_t kTile = 1 << 20;

// Each of the three calls write(parameter, first element, values in fp32) for every tile of its part of the result.
void stream_checkpoint(const fs::path& folder, const model::Architecture& model, const shard::TileCallback& write) {
  const checkpoint::SavedState state(checkpoint::Checkpoint::open(folder, /*threads=*/1).folder);
  std::vector<float> values;
  for (const unit::Parameter* trained : run::trained_in_result(model)) {
    const unit::Parameter parameter{.name = trained->name, .trained = true};
    shard::for_each_range(weights::TensorInfo{.shape = trained->shape}.elements(), kTile, [&](shard::Range tile) {
      values.resize(tile.count);
      state.read_weights(parameter, tile.first, ops::host_matrix(std::span(values)));
      write(parameter, tile.first, ops::host_matrix(std::span(values)));
    });
  }
}

void stream_frozen_from_files(const planning::ModelFiles& files, ops::Kernels& kernels,
                              const shard::TileCallback& write) {
  std::vector<float> stored;
  std::vector<float> widened;
  for (const unit::Parameter* parameter : run::frozen_in_result(files.architecture)) {
    shard::for_each_range(weights::TensorInfo{.shape = parameter->shape}.elements(), kTile, [&](shard::Range tile) {
      stored.resize(tile.count);
      widened.resize(tile.count);
      const ops::Matrix as_stored =
          shard::as_vector(ops::host_matrix(std::span(stored)), parameter->stored, tile.count);
      files.weights.read(*parameter, tile.first, as_stored);
      kernels.copy(as_stored, ops::host_matrix(std::span(widened)));
      write(*parameter, tile.first, ops::host_matrix(std::span(widened)));
    });
  }
}

// As the model computed with them, which may be narrower than their files had them. Every rank calls it.
void stream_frozen_from_memory(const model::Architecture& model, planning::Engine& engine,
                               const shard::TileCallback& write) {
  std::set<std::string> wanted;
  for (const unit::Parameter* parameter : run::frozen_in_result(model)) wanted.insert(parameter->name);
  std::vector<unit::Visit> visits(model.units.size());
  for (int index = 0; unit::Visit& visit : visits) visit.unit = index++;
  std::vector<float> values;
  engine.store.begin_pass(visits);
  for (const unit::Visit& visit : visits) {
    const unit::UnitView& view = engine.store.acquire(visit.unit);
    for (size_t slot = 0; const unit::Parameter& parameter : model.units[visit.unit].parameters) {
      const ops::Matrix weight = view.parameters[slot++].weight.flat();
      if (!write || !wanted.contains(parameter.name)) continue;
      shard::for_each_range(weight.cols, kTile, [&](shard::Range tile) {
        values.resize(tile.count);
        engine.kernels->copy(tile.of(weight), ops::host_matrix(std::span(values)));
        write(parameter, parameter.first_element() + tile.first, ops::host_matrix(std::span(values)));
      });
    }
    engine.store.release();
  }
  engine.store.end_pass();
}

// The result of fewer steps goes only once the new one is whole, and stays if someone has added to it.
void replace_folder(const fs::path& staged, const fs::path& folder) {
  if (!fs::exists(folder)) return publish_folder(staged, folder);
  std::string earlier = folder.string() + ".earlier";
  for (int number = 2; fs::exists(earlier); ++number) earlier = fmt::format("{}.earlier-{}", folder.string(), number);
  fs::rename(folder, earlier);
  publish_folder(staged, folder);
  const auto is_replaced = [&](const fs::directory_entry& entry) {
    return fs::exists(folder / entry.path().filename());
  };
  if (std::ranges::all_of(fs::directory_iterator(earlier), is_replaced)) {
    fs::remove_all(earlier);
  } else {
    log::info("kept the earlier result as {}, since it has files that no run wrote", earlier);
  }
}

void check_finite(const unit::Parameter& parameter, std::span<const float> values, DType type) {
  // Just under these, a value still rounds to the type's largest.
  const float limit = type == DType::kF16 ? 65520.0F : type == DType::kBF16 ? 0x1.ffp127F : INFINITY;
  if (std::ranges::all_of(values, [&](float value) { return std::abs(value) < limit; })) return;
  throw RunError("{} has values that are not finite in {}, so nothing was saved; lower optimizer.lr", parameter.name,
                 ops::name_of(type));
}

// Takes fp32 tiles, which it changes.
shard::TileCallback writer_to(run::ResultWriter& files, const PreparedRun& run, ops::Kernels& kernels) {
  return [&, memory = std::vector<std::byte>()](const unit::Parameter& parameter, int64_t first,
                                                const ops::Matrix& tile) mutable {
    const DType type = files.type_of(parameter.name);
    const std::span values(tile.row<float>(0), tile.cols);
    if (parameter.trained) {
      run::to_result_units(parameter.name, run.plan.objective, values);
      // By the files' names, as an export rounds them.
      files.form_of(parameter.name)
          .for_each_piece(first, tile.cols, [&](const std::string& name, int64_t start, int64_t offset, int64_t count) {
            exporting::StochasticRounding(name, type).apply(start, values.subspan(offset, count));
          });
    }
    check_finite(parameter, values, type);
    memory.resize(tile.cols * bytes_of(type));
    const ops::Matrix rounded{memory.data(), type, ops::Place::kHost, 1, tile.cols, tile.cols};
    kernels.copy(tile, rounded);
    files.write(parameter.name, first, rounded);
  };
}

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
  options.decoder.int8 = false;
  options.decoder.trained_tokens = 0;
  options.store.gather_type.reset();
  if (ranks != run.fingerprint.ranks) options.store.replicas = 1;
  if (bytes_for(model, options, ranks) > bytes_for(run.files.architecture, training, run.fingerprint.ranks)) {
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
                      const std::function<void()>& between_passes) {
  objective::ObjectiveOptions objective = run.plan.objective;
  objective.label_scale.reset();
  const infer::ModelInUse saved = result_of(run, result);
  const infer::InferenceModel scored(planning::ModelSettings(saved.recipe), saved);
  std::vector<unit::Sample> samples = planning::all_samples(set);
  if (objective.needs_reference() && !planning::refers_to_base(objective, scored.architecture())) {
    const infer::ModelInUse start = start_of(run);
    const infer::InferenceModel reference(planning::ModelSettings(start.recipe), start);
    reference.run_on(group, scoring_options(run, reference.architecture(), group.size()),
                     [&](planning::Engine& engine) { infer::add_references(engine, samples, between_passes); });
  }
  const eval::Evaluator evaluator(set, run.plan.eval, objective, run.data.format, result, group.rank() == 0);
  eval::Report report;
  const auto score = [&](planning::Engine& engine) {
    report = evaluator.run({scored.architecture().config, engine.decoder, engine.stepper, *engine.kernels, group},
                           samples, between_passes);
  };
  scored.run_on(group, scoring_options(run, scored.architecture(), group.size()), score,
                objective::make_objective(objective, run.plan.tuning.head_outputs));
  return report;
}

}  // namespace

void save_result(const PreparedRun& run, planning::Engine& engine, comm::Group& group, OutputWatch& output,
                 const std::optional<fs::path>& checkpoint) {
  const bool leads = group.rank() == 0;
  const auto staged = [&] { return run.result_in(output.path()) += ".partial"; };
  try {
    std::optional<run::ResultWriter> files;
    shard::TileCallback write;
    if (leads) {
      fs::remove_all(staged());
      create_folder(staged());
      run.result_settings.write(staged());
      write = writer_to(files.emplace(run.files, run.plan.save_type, staged()), run, *engine.kernels);
    }
    if (!checkpoint) engine.store.stream_trained(write);
    if (checkpoint && leads) stream_checkpoint(*checkpoint, run.files.architecture, write);
    const bool has_other_parts = !run.files.architecture.adapter && !run.files.weights.other_parts().empty();
    const bool has_frozen = has_other_parts || !run::frozen_in_result(run.files.architecture).empty();
    if (files && !run.files.weights.overwritten()) {
      stream_frozen_from_files(run.files, *engine.kernels, write);
      files->copy_other_parts(*engine.kernels);
    }
    if (has_frozen && group.gather(char{run.files.weights.overwritten().has_value()}).front() == 1) {
      if (has_other_parts || run.plan.engine.store.offload == shard::Offload::kDisk)
        throw RunError("the base's weights were overwritten, so no result was saved; restore them, and run again");
      stream_frozen_from_memory(run.files.architecture, engine, write);
    }
    output.follow();
    if (leads) replace_folder(staged(), run.result_in(output.path()));
  } catch (...) {
    if (std::error_code ignored; leads && !output.has_moved()) fs::remove_all(staged(), ignored);
    throw;
  }
}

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

bool can_score_result(const PreparedRun& run) {
  if (!run.files.architecture.adapter && !run.plan.objective.needs_reference()) return true;
  try {
    const infer::ModelInUse start = start_of(run);
    const planning::ModelSettings settings(start.recipe);
    const planning::ModelFiles files = planning::ModelFiles::open(settings, start.recipe, /*training=*/true);
    return run.fingerprint.started_from(run::WeightsAtHand::of(settings, files, run.plan.from_scratch));
  } catch (const InputError&) {
    return false;
  }
}

eval::Report score_result(const PreparedRun& run, const fs::path& result, comm::Group& group, bool all_see_it,
                          const std::function<void()>& between_passes) {
  const std::optional<data::Dataset>& set = run.data.validation;
  if (!set || (!all_see_it && group.rank() != 0)) return {};
  if (all_see_it) return score_on(group, run, *set, result, between_passes);
  comm::Alone alone;
  return score_on(alone, run, *set, result, [] {});
}

}  // namespace shardtune::training
