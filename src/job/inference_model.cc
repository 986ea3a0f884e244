#include "job/inference_model.h"

#include "job/launcher.h"

namespace shardtune::job {

InferenceModel::InferenceModel(const ModelSettings& settings, const ModelInUse& model)
    : files_(ModelFiles::open(settings, model.recipe, /*training=*/false)) {
  if (!model.is_checkpoint) return;
  const checkpoint::SavedState& trained = trained_.emplace(model.run);
  for (unit::Unit& unit : files_.architecture.units) {
    for (unit::Parameter& parameter : unit.parameters) {
      if (trained.holds(parameter)) parameter.stored = ops::DType::kF32;
    }
  }
}

void InferenceModel::run(const EngineOptions& options, const std::function<void(Engine&, comm::Group&)>& work,
                         std::unique_ptr<step::Objective> objective) const {
  const auto read = [this](const unit::Parameter& parameter, int64_t first, const ops::Matrix& values) {
    if (!trained_ || !trained_->holds(parameter)) return files_.weights.read(parameter, first, values);
    trained_->read_weights(parameter, first, values);
  };
  run_ranks({}, [&](comm::Group& group) {
    Engine engine(files_.architecture, options, group, Engine::kReal, std::move(objective));
    engine.store.load(read, {});
    work(engine, group);
  });
}

}  // namespace shardtune::job
