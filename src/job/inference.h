#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "eval/exact_match.h"
#include "recipe/recipe.h"

// Using a model: scoring it and generating with it.
namespace shardtune::job {

enum class Use : uint8_t { kScore, kGenerate };

struct ModelInUse {
  recipe::Recipe recipe;
  // If the model is a run, which lends its data settings:
  std::string run_data_digest;
  std::optional<data::DataOptions> without_run_columns;
};

// `model` is a model folder, a Hub id, an adapter folder or a finished run. Warns of overrides that `use` does not
// heed.
ModelInUse find_model(const std::string& model, std::span<const std::string> overrides, Use use);

struct Score {
  double loss = 0;
  int64_t trained_tokens = 0;
  std::vector<eval::Prediction> predictions;  // If asked for.
};

// Scores the recipe's validation set.
Score evaluate(const ModelInUse& model, bool with_predictions);

struct Prompt {
  std::string text;
  bool raw = false;  // Without the chat template.
  int64_t max_tokens = 256;
};

// Hands the greedy completion to `print`, piece by piece as it is written. Returns whether the model ended it.
bool generate_text(const recipe::Recipe& recipe, const Prompt& prompt,
                   const std::function<void(std::string_view)>& print);

}  // namespace shardtune::job
