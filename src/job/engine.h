#pragma once

#include <memory>
#include <span>
#include <vector>

#include "comm/group.h"
#include "data/dataset.h"
#include "job/model_files.h"
#include "model/decoder.h"
#include "recipe/recipe.h"
#include "shard/sharded_store.h"
#include "step/stepper.h"

namespace shardtune::job {

// How a rank computes. None of it changes a result by more than rounding.
struct EngineOptions {
  // Resolves each `auto` of `train` that concerns the engine, in place. `longest_sample` is the most tokens that must
  // run at once.
  static EngineOptions resolve(recipe::TrainOptions& train, int ranks, int64_t longest_sample, bool training);

  recipe::KernelChoice kernels = recipe::KernelChoice::kTuned;
  int64_t micro_batch_tokens = 0;
  model::DecoderOptions decoder;
};

// One rank's part of a model, loaded and ready to run.
struct Engine {
  Engine(const ModelFiles& files, const EngineOptions& options, comm::Group& group);

  // The loss on a whole set, with a progress bar. Throws RunError unless it is finite.
  step::Totals evaluate(const data::Dataset& samples);

  std::unique_ptr<ops::Kernels> kernels;
  shard::ShardedStore store;
  model::Decoder decoder;
  step::TokenCrossEntropy objective;
  step::Stepper stepper;
};

std::vector<unit::Sample> samples_at(const data::Dataset& samples, std::span<const int64_t> indices);

}  // namespace shardtune::job
