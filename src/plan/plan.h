#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "plan/engine.h"
#include "recipe/recipe.h"

// Resolves a recipe, which is a request, into the plan of a run. That takes three steps, and none changes the request:
//   TrainingInputs::read  reads the model's config and the data, and decides the task and the length,
//   open_weights          decides what depends on the weights, and
//   choose_layout         decides sharding, offload and micro-batches.
namespace shardtune::planning {

// What is learnt from which samples.
struct Task {
  data::DataOptions data;
  objective::ObjectiveOptions objective;
  model::TuningOptions tuning;
};

struct Arithmetic {
  bool on_gpu() const { return device == recipe::Device::kCuda; }

  recipe::Device device = recipe::Device::kCpu;
  recipe::KernelChoice kernels = recipe::KernelChoice::kPortable;
  recipe::Precision precision = recipe::Precision::kFp32;
  bool exact = false;
};

struct Length {
  int64_t batch = 1;  // The samples in a step.
  double epochs = 1;
  int64_t steps = 1;
  bool is_given_in_steps = false;     // `epochs` then has no effect.
  int64_t eval_every = 0;             // Steps. With 0, validation runs only before the first and after the last.
  std::optional<double> eval_epochs;  // As the request has it.
};

// All of a plan but its layout.
struct Training : Task {
  // Takes the other sections as the request has them.
  static Training of(const recipe::Recipe& request, const Task& task, const Arithmetic& arithmetic,
                     const Length& length);

  std::string model;
  std::string revision;  // The commit, for a model on the Hub.
  bool from_scratch = false;
  uint64_t seed = 0;
  model::LoraOptions lora;
  optim::OptimizerOptions optimizer;
  recipe::EvalOptions eval;
  recipe::ReportOptions report;
  Arithmetic arithmetic;
  Length length;
  std::shared_ptr<const SecondModel> second;  // If the objective needs one. `open_weights` opens it.

  fs::path output;
  ops::DType save_type = ops::DType::kF32;  // Like `lora.token_rows`, it is decided by `open_weights`.
  recipe::CheckpointOptions checkpoint;
  recipe::FaultToleranceOptions fault_tolerance;
};

// How a run is spread over ranks and memories. The members are the keys of the same names.
struct Layout {
  // With the simplest choice for each `auto`.
  static Layout of(const recipe::TrainOptions& train, const recipe::ParallelOptions& parallel);

  step::Batching batching;
  bool share_prefixes = false;
  bool recompute = false;
  std::optional<int64_t> recomputed_layers;  // If empty, all or none.
  shard::Strategy sharding = shard::Strategy::kNoShard;
  int64_t replicas = 1;
  shard::Offload offload = shard::Offload::kNone;
  shard::Offload offload_activations = shard::Offload::kNone;
  std::string offload_dir;
  int64_t memory_limit = 0;  // In bytes, like the next.
  std::optional<int64_t> bucket_size;
  bool average_in_collective = false;
  recipe::Precision reduce_dtype = recipe::Precision::kFp32;
  std::optional<shard::GatherType> gather_dtype;  // If empty, each weight's own.
  bool reshard_after_forward = true;
  bool overlap = true;
  bool fuse_grad_accumulation = true;
  std::vector<std::string> keep_whole;
  std::optional<bool> hold_weights;  // Stays empty in a run that samples no text.
};

// Where the ranks' shadows are kept. On disk is in `offload_dir`.
enum class Shadow : uint8_t { kNone, kMemory, kDisk };

struct Plan : Training {
  Layout layout;
  EngineOptions engine;  // Follows from the rest, and from the lengths of the samples.
  Shadow shadow = Shadow::kNone;
};

// The decoder's sizes, which follow from the data, are left to the caller.
EngineOptions engine_options(const Arithmetic& arithmetic, const Layout& layout,
                             const optim::OptimizerOptions& optimizer);

// The request for exactly this, from which recipe.yaml and fingerprints are written.
recipe::Recipe as_recipe(const Training& training);
recipe::Recipe as_recipe(const Plan& plan);

recipe::Recipe with_task(recipe::Recipe request, const Task& task);
recipe::Recipe with_layout(recipe::Recipe request, const Layout& layout);

// Rank 0 sends its plan to the ranks that were started apart from it. They resolve it with their own copies of the
// inputs, which they find and read as their `own` request says. The layout is not theirs to decide.
std::string to_message(const Plan& plan);
recipe::Recipe request_from(const std::string& message, const recipe::Recipe& own);

// `output`, or runs/<model>-<data>.
fs::path output_folder(const recipe::Recipe& request);

}  // namespace shardtune::planning
