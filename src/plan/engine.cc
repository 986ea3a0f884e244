#include "plan/engine.h"

#include "base/profile.h"
#include "model/heads/head_settings.h"
#include "ops/cpu.h"
#include "ops/gpu.h"

namespace shardtune::planning {
namespace {

std::vector<unit::Unit> join_units(const model::Architecture& first, const model::Architecture& second) {
  std::vector<unit::Unit> units = first.units;
  for (const unit::Unit& unit : second.units) {
    for (unit::Parameter& parameter : units.emplace_back(unit).parameters) parameter.of_second_model = true;
  }
  return units;
}

model::DecoderOptions second_decoder_options(const SecondModel& second, model::DecoderOptions options) {
  options.trained_tokens = 0;
  options.router_weight = 0;
  if (second.is_teacher()) options.head_tile = {1, 1};  // Its student's decoder sweeps its head.
  return options;
}

std::optional<model::Teacher> teacher_in(const Engine& engine, int first_unit) {
  const SecondModel* second = engine.second.get();
  if (second == nullptr || !second->loss) return std::nullopt;
  return model::Teacher{*engine.second_decoder, {second->architecture, first_unit, *second->loss}};
}

}  // namespace

ops::DType save_type(const recipe::Recipe& recipe, const model::Architecture& model) {
  if (model.adapter || recipe.train.save_dtype == recipe::SaveType::kFp32) return ops::DType::kF32;
  if (recipe.train.save_dtype)
    return recipe.train.save_dtype == recipe::SaveType::kBf16 ? ops::DType::kBF16 : ops::DType::kF16;
  const ops::DType stored = model.stored_type();
  return stored == ops::DType::kF16 && !model::suits_fp16(model.config.head.scale) ? ops::DType::kF32 : stored;
}

std::unique_ptr<ops::Kernels> make_kernels(const EngineOptions& options, bool imaginary) {
  // They need no libtorch.
  if (imaginary) return ops::make_tuned_kernels();
  const bool tuned = options.kernels == recipe::KernelChoice::kTuned;
  std::unique_ptr<ops::Kernels> kernels =
      options.store.on_gpu ? ops::make_gpu_kernels(tuned ? ops::GpuForms::kFused : ops::GpuForms::kPortable)
      : tuned              ? ops::make_tuned_kernels()
                           : ops::make_portable_kernels();
  return profile::requested() ? ops::profiled(std::move(kernels)) : std::move(kernels);
}

Engine::Engine(const model::Architecture& model, const EngineOptions& options, comm::Group& group, Memory memory,
               std::unique_ptr<objective::Objective> loss)
    : second(options.second),
      joint_units(second ? join_units(model, second->architecture) : std::vector<unit::Unit>()),
      kernels(make_kernels(options, memory == kImaginary)),
      arena(memory == kReal ? ops::Arena(*kernels) : ops::Arena::imaginary()),
      store(second ? joint_units : model.units, options.store, *kernels, arena, group),
      second_store(store, static_cast<int>(model.units.size())),
      second_decoder(second ? std::make_unique<model::Decoder>(second->architecture,
                                                               second_decoder_options(*second, options.decoder),
                                                               *kernels, arena, second_store)
                            : nullptr),
      decoder(model, options.decoder, *kernels, arena, store, teacher_in(*this, static_cast<int>(model.units.size()))),
      objective(std::move(loss)),
      stepper(decoder, store, *objective, *kernels, group, options.batching, options.sharing) {
  if (second && !second->is_teacher()) stepper.refer_to(*second_decoder);
}

void Engine::load(const model::StartingWeights& weights, const shard::StateReader& saved) {
  load([&weights](const unit::Parameter& parameter, int64_t first,
                  const ops::Matrix& values) { weights.read(parameter, first, values); },
       saved);
}

void Engine::load(const shard::TileCallback& start, const shard::StateReader& saved) {
  store.load(
      [this, start](const unit::Parameter& parameter, int64_t first, const ops::Matrix& values) {
        parameter.of_second_model ? second->read(parameter, first, values) : start(parameter, first, values);
      },
      saved);
}

std::vector<unit::Visit> Engine::visits_of_a_pass() const {
  std::vector<unit::Visit> visits;
  if (second)
    visits = second_store.shifted(second->is_teacher() ? second_decoder->teaching_visits()
                                                       : second_decoder->scoring_visits());
  std::ranges::copy(decoder.training_visits(), std::back_inserter(visits));
  return visits;
}

unit::Sample sample_at(const data::Dataset& set, int64_t index) {
  if (set.is_labelled()) return {{.ids = set[index].input_ids, .targets = set.targets(index)}};
  unit::Sample sample;
  for (int64_t which = 0; which < set.sequences_per_sample(); ++which) {
    const data::Sample sequence = set.sequence(index, which);
    sample.push_back({sequence.input_ids, sequence.labels});
  }
  if (set.task() == data::Task::kUnpaired) sample.front().targets = set.targets(index);
  return sample;
}

std::vector<unit::Sample> all_samples(const data::Dataset& set) {
  std::vector<unit::Sample> samples;
  samples.reserve(set.size());
  for (int64_t index = 0; index < set.size(); ++index) samples.push_back(sample_at(set, index));
  return samples;
}

}  // namespace shardtune::planning
