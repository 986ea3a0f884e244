#pragma once

#include "data/load.h"
#include "data/sample_order.h"
#include "job/engine.h"
#include "job/model_files.h"
#include "recipe/recipe.h"

namespace shardtune::job {

// A recipe with its inputs read and checked and every `auto` resolved. Only the weights are still to come, so that a
// mistake in the recipe or the data shows before a long download.
struct TrainingPlan {
  TrainingPlan(recipe::Recipe given, int rank_count);

  // Opens the weights, and resolves what depends on them.
  ModelFiles open_weights();

  recipe::Recipe recipe;
  int ranks;
  ModelSettings settings;
  data::ChatFormat format;
  data::LoadedData data;
  data::SampleOrder order;
  int64_t steps;
  EngineOptions engine;
};

// `output`, or runs/<model>-<data>.
fs::path output_folder(const recipe::Recipe& recipe);

// Throws InputError unless `data.train` is set.
void require_training_data(const recipe::Recipe& recipe);

}  // namespace shardtune::job
