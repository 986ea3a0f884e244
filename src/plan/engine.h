#pragma once

#include <memory>
#include <vector>

#include "comm/group.h"
#include "data/store/dataset.h"
#include "generate/room.h"
#include "model/decoder.h"
#include "plan/model_files.h"
#include "plan/second_model.h"
#include "recipe/recipe.h"
#include "shard/options.h"
#include "shard/sharded_store.h"
#include "step/partition.h"
#include "step/stepper.h"
#include "unit/packed_batch.h"
#include "unit/shifted_store.h"

namespace shardtune::planning {

// What `train.save_dtype` comes to.
ops::DType save_type(const recipe::Recipe& recipe, const model::Architecture& model);

// How a rank computes and where it keeps things.
struct EngineOptions {
  recipe::KernelChoice kernels = recipe::KernelChoice::kTuned;
  step::Batching batching;
  step::Sharing sharing;
  model::DecoderOptions decoder;
  shard::StoreOptions store;
  std::shared_ptr<const SecondModel> second;  // If the objective needs one.
  generate::Room answers;  // For the text that a training run samples, beside all that the engine takes.
};

// Those of an `imaginary` engine are never called, and so never start a GPU.
std::unique_ptr<ops::Kernels> make_kernels(const EngineOptions& options, bool imaginary);

// One rank's part of a model, and of the second model if there is one. They share the store.
struct Engine {
  enum Memory : uint8_t { kReal, kImaginary };

  Engine(const model::Architecture& model, const EngineOptions& options, comm::Group& group, Memory memory = kReal,
         std::unique_ptr<objective::Objective> loss = objective::make_objective({}, 0));

  // `weights` must outlive the engine.
  void load(const model::StartingWeights& weights, const shard::StateReader& saved = {});
  void load(const shard::TileCallback& start, const shard::StateReader& saved = {});

  // Of both models, for one pass of a step.
  std::vector<unit::Visit> visits_of_a_pass() const;

  std::shared_ptr<const SecondModel> second;
  std::vector<unit::Unit> joint_units;  // Both models', if there are two.
  std::unique_ptr<ops::Kernels> kernels;
  ops::Arena arena;
  shard::ShardedStore store;
  unit::ShiftedStore second_store;
  std::unique_ptr<model::Decoder> second_decoder;
  model::Decoder decoder;
  std::unique_ptr<objective::Objective> objective;
  step::Stepper stepper;
};

// A set's samples as the engine takes them: views, with no noise keys and no references.
unit::Sample sample_at(const data::Dataset& set, int64_t index);
std::vector<unit::Sample> all_samples(const data::Dataset& set);

}  // namespace shardtune::planning
