#pragma once

#include <optional>
#include <string>

#include "data/encode/chat_format.h"
#include "data/store/dataset.h"
#include "hub/hub.h"
#include "model/architecture.h"
#include "model/starting_weights.h"
#include "recipe/recipe.h"

namespace shardtune::planning {

// What is known of a recipe's model before any of its weights are fetched.
struct ModelSettings {
  // Fetches the small files, and checks them and the adapter's settings.
  explicit ModelSettings(const recipe::Recipe& recipe);

  // Throws InputError if the model has no row for one of the set's ids.
  void check_fits(const data::Dataset& samples) const;

  // The model to train, going by the settings alone.
  model::Architecture describe() const { return {config, adapter, /*training=*/true, /*block_rows=*/0, tuning}; }

  hub::ModelSource source;
  std::optional<fs::path> adapter_folder;
  model::TuningOptions tuning;
  model::Config config;  // With the vocabulary and the head of the adapter and the recipe.
  std::optional<model::Adapter> adapter;
};

// The model's weights, fetched and checked against its settings but not yet read.
struct ModelFiles {
  static ModelFiles open(const ModelSettings& settings, const recipe::Recipe& recipe, bool training,
                         int64_t block_rows = 0);

  model::Architecture architecture;
  model::StartingWeights weights;
};

// The recipe's model with its small files fetched. Throws InputError if it names none.
hub::ModelSource fetch_model_settings(const recipe::Recipe& recipe);

// The folder of the recipe's adapter if that has the file, and otherwise the model's: a result carries its own
// tokenizer, template and stop tokens.
fs::path folder_with(const std::string& file, const hub::ModelSource& source, const recipe::Recipe& recipe);

data::ChatFormat load_format(const hub::ModelSource& source, const recipe::Recipe& recipe);

// The tokenizer alone, as its files have it, if there are any.
std::optional<text::Tokenizer> find_tokenizer(const hub::ModelSource& source, const recipe::Recipe& recipe);

// Of its files as they are now. Fingerprints store it, so it must never change.
std::string digest_of_tokenizer(const data::ChatFormat& format);

}  // namespace shardtune::planning
