#include "job/engine.h"

#include <cmath>
#include <numeric>

#include "base/progress.h"

namespace shardtune::job {

Engine::Engine(const model::Architecture& model, const EngineOptions& options, comm::Group& group, Memory memory)
    : kernels(make_kernels(options, memory == kImaginary)),
      arena(memory == kReal ? ops::Arena(*kernels) : ops::Arena::imaginary()),
      store(model.units, options.store, *kernels, arena, group),
      decoder(model, options.decoder, *kernels, arena, store),
      stepper(decoder, store, objective, *kernels, group, options.batching) {}

void Engine::load(const model::StartingWeights& weights, const shard::StateReader& saved) {
  store.load([&weights](const unit::Parameter& parameter, int64_t first,
                        const ops::Matrix& values) { weights.read(parameter, first, values); },
             saved);
}

step::Totals Engine::evaluate(const data::Dataset& samples, const std::function<void()>& between_passes) {
  std::vector<int64_t> all(samples.size());
  std::iota(all.begin(), all.end(), 0);
  std::optional<Progress> progress;
  const step::Totals totals = stepper.evaluate(samples_at(samples, all), [&](int64_t done, int64_t passes) {
    if (done == passes) return;
    if (between_passes) between_passes();
    if (!progress) progress.emplace("validate", passes, done);
    progress->update(done, fmt::format("{}%", 100 * done / passes));
  });
  if (!std::isfinite(totals.loss)) {
    throw RunError("the validation loss is not finite; check the weights for NaN or infinity, or lower optimizer.lr");
  }
  return totals;
}

std::vector<unit::Sample> samples_at(const data::Dataset& samples, std::span<const int64_t> indices) {
  std::vector<unit::Sample> chosen;
  chosen.reserve(indices.size());
  for (const int64_t index : indices) chosen.push_back({{samples[index].input_ids, samples[index].labels}});
  return chosen;
}

}  // namespace shardtune::job
