#pragma once

#include <memory>
#include <span>
#include <vector>

#include "comm/group.h"
#include "data/dataset.h"
#include "job/engine_options.h"
#include "job/model_files.h"
#include "model/decoder.h"
#include "recipe/recipe.h"
#include "shard/sharded_store.h"
#include "step/stepper.h"

namespace shardtune::job {

// One rank's part of a model.
struct Engine {
  enum Memory : uint8_t { kReal, kImaginary };

  Engine(const model::Architecture& model, const EngineOptions& options, comm::Group& group, Memory memory = kReal);

  // `weights` must outlive the engine.
  void load(const model::StartingWeights& weights, const shard::StateReader& saved = {});

  // The loss on a whole set, with a progress bar. Calls `between_passes` on every rank. Throws RunError unless the
  // loss is finite.
  step::Totals evaluate(const data::Dataset& samples, const std::function<void()>& between_passes = {});

  std::unique_ptr<ops::Kernels> kernels;
  ops::Arena arena;
  shard::ShardedStore store;
  model::Decoder decoder;
  step::TokenCrossEntropy objective;
  step::Stepper stepper;
};

std::vector<unit::Sample> samples_at(const data::Dataset& samples, std::span<const int64_t> indices);

}  // namespace shardtune::job
