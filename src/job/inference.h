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

// The recipe that uses `model`, which is a model folder, a Hub id, an adapter folder or a finished run, with
// `overrides` applied. A run lends its data settings. Throws InputError for an override that only training heeds.
recipe::Recipe recipe_for_model(const std::string& model, std::span<const std::string> overrides);

struct Score {
  double loss = 0;
  int64_t trained_tokens = 0;
  std::vector<eval::Prediction> predictions;  // If asked for.
};

// Scores the recipe's validation set.
Score evaluate(recipe::Recipe recipe, bool with_predictions);

struct Prompt {
  std::string text;
  bool raw = false;  // Without the chat template.
  int64_t max_tokens = 256;
};

// Hands the greedy completion to `print`, piece by piece as it is written.
void generate_text(recipe::Recipe recipe, const Prompt& prompt, const std::function<void(std::string_view)>& print);

}  // namespace shardtune::job
