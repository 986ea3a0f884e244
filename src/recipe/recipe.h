#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "base/file.h"
#include "data/options.h"
#include "model/lora_options.h"
#include "step/options.h"

namespace shardtune::recipe {

enum class Precision { kFp32, kBf16 };
enum class SaveType { kFp32, kBf16, kFp16 };
enum class KernelChoice { kTuned, kPortable };

// In all of these an empty optional stands for `auto`, which `job` resolves.
struct TrainOptions {
  int64_t epochs = 1;
  std::optional<int64_t> steps;  // Wins over `epochs`.
  int64_t batch = 16;
  std::optional<int64_t> micro_batch_tokens;
  std::optional<Precision> precision;
  std::optional<KernelChoice> kernels;
  std::optional<bool> recompute;
  bool from_scratch = false;
  std::optional<int64_t> eval_every;  // 0 validates only before the first step and after the last.
  std::optional<SaveType> save_dtype;
};

struct Recipe {
  std::string model;
  std::string revision = "main";
  std::optional<std::string> output;
  uint64_t seed = 0;
  data::DataOptions data;
  TrainOptions train;
  step::OptimizerOptions optimizer;  // `lr: auto` is resolved on reading.
  model::LoraOptions lora;           // So is `alpha: auto`.
};

// Applies a YAML file, if there is one, and then `key=value` overrides to `start`, or else to the defaults.
// Throws InputError. `model` and `data.train` stay empty if they are not given.
Recipe read_recipe(const std::optional<fs::path>& file, std::span<const std::string> overrides,
                   const std::optional<Recipe>& start = {});

// Every key with its value, as YAML that reads back to the same recipe.
std::string to_yaml(const Recipe& recipe);

struct Difference {
  std::string key;
  std::string before;
  std::string after;
};

// The first key whose change makes `after` another run than `before`, and not merely the same run at another cost.
std::optional<Difference> first_difference(const Recipe& before, const Recipe& after);

// The keys with their defaults and meanings, for `--help` and as the Markdown of the reference page.
std::string keys_help();
std::string keys_reference();

}  // namespace shardtune::recipe
