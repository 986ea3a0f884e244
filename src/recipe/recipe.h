#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/file.h"
#include "data/options.h"
#include "model/lora_options.h"
#include "model/tuning_options.h"
#include "objective/options.h"
#include "optim/options.h"
#include "recipe/eval_options.h"
#include "recipe/report_options.h"
#include "shard/options.h"

// A recipe is a request for a run, read from YAML and key=value overrides. schema.h has its keys, and foreign/ reads
// other tools' recipes.
namespace shardtune::recipe {

enum class Precision { kFp32, kBf16, kInt8 };
enum class SaveType { kFp32, kBf16, kFp16 };
enum class KernelChoice { kTuned, kPortable };
enum class Device { kCpu, kCuda };

// In all of these an empty optional stands for `auto`, which plan/ resolves.
struct TrainOptions {
  std::optional<double> epochs;
  std::optional<int64_t> steps;  // Wins over `epochs`.
  std::optional<int64_t> batch;
  std::optional<int64_t> micro_batch_tokens;
  std::optional<int64_t> micro_batches_per_pass;
  std::optional<bool> share_prefixes;
  bool exact = false;
  std::optional<Precision> precision;
  std::optional<KernelChoice> kernels;
  std::optional<bool> recompute;
  std::optional<int64_t> recomputed_layers;
  bool from_scratch = false;
  std::optional<int64_t> eval_every;  // 0 validates only before the first step and after the last.
  std::optional<double> eval_epochs;  // What `eval_every: auto` goes by.
  std::optional<SaveType> save_dtype;
};

struct ParallelOptions {
  std::optional<shard::Strategy> sharding;
  std::optional<int64_t> replicas;
  std::optional<shard::Offload> offload;
  std::optional<shard::Offload> offload_activations;
  std::optional<std::string> offload_dir;
  std::optional<int64_t> memory_limit;  // In bytes, like the next.
  std::optional<int64_t> bucket_size;
  bool average_in_collective = false;
  Precision reduce_dtype = Precision::kFp32;
  std::optional<shard::GatherType> gather_dtype;
  bool reshard_after_forward = true;
  bool overlap = true;
  bool fuse_grad_accumulation = true;
  std::vector<std::string> keep_whole;
  std::optional<bool> hold_weights;
};

struct CheckpointOptions {
  std::optional<int64_t> every;  // Steps, and 0 for never. `auto` goes by the clock.
  int64_t keep = 2;
  std::string resume = "auto";  // auto, none or a folder.
  bool new_samples = false;
};

struct FaultToleranceOptions {
  bool is_replica() const { return !lighthouse.empty(); }
  int64_t replica_timeout_ms() const { return timeout_ms.value_or(10'000); }

  std::optional<bool> shadow;
  std::string lighthouse;
  std::string replica;  // Empty for auto.
  int64_t min_replicas = 1;
  std::optional<int64_t> timeout_ms;
  int64_t gpu_timeout_ms = 600'000;
  int64_t give_up_ms = 600'000;
};

struct Recipe {
  bool trains_adapter() const { return lora.rank > 0 || !lora.init.empty(); }

  std::string model;
  std::string revision = "main";
  std::optional<std::string> output;
  uint64_t seed = 0;
  std::optional<Device> device;
  data::DataOptions data;
  TrainOptions train;
  optim::OptimizerOptions optimizer;
  model::LoraOptions lora;  // `alpha: auto` is resolved on reading.
  model::TuningOptions tuning;
  objective::ObjectiveOptions objective;
  EvalOptions eval;
  ReportOptions report;
  ParallelOptions parallel;
  CheckpointOptions checkpoint;
  FaultToleranceOptions fault_tolerance;
};

// Applies a YAML file, if there is one, and then `key=value` overrides to `start`, or else to the defaults.
// Throws InputError. `model` and `data.train` stay empty if they are not given.
Recipe read_recipe(const std::optional<fs::path>& file, std::span<const std::string> overrides,
                   const std::optional<Recipe>& start = {});

// Applies one `key=value` and nothing else. Throws InputError.
void assign(Recipe& recipe, const std::string& key_and_value);

// Every key with its value, as YAML that reads back to the same recipe.
std::string to_yaml(const Recipe& recipe);
Recipe from_yaml(std::string_view yaml, const std::string& origin);

struct KeyValue {
  std::string key;
  std::string value;  // As an override would give it.
  bool may_change;    // Another value gives the same run at another cost, or a longer one.
};

std::vector<KeyValue> key_values(const Recipe& recipe);

// The keys with their defaults and meanings, for `--help` and as the Markdown of the reference page.
std::string keys_help();
std::string keys_reference();

}  // namespace shardtune::recipe
