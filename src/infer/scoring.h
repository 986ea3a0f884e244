#pragma once

#include <string>

#include "eval/report.h"
#include "infer/inference.h"
#include "plan/engine.h"
#include "plan/model_files.h"

namespace shardtune::infer {

// Gives each sample the log-probabilities of the engine's model as its references.
void add_references(planning::Engine& engine, std::span<unit::Sample> samples,
                    const std::function<void()>& between_passes);

// Samples to score, and the model's task as they resolve it.
struct ScoredSet {
  planning::Task task;
  data::Dataset set;
};

// The recipe's validation set, checked against the model. Throws InputError.
ScoredSet load_scored_set(const ModelInUse& model, const planning::ModelSettings& settings,
                          const data::ChatFormat& format);

// What the run of `model` started from. Throws InputError, ending in `advice`, if that has changed or gone.
ModelInUse find_start(const ModelInUse& model, bool has_adapter, std::string_view advice);

struct ScoringOptions {
  bool wants_predictions = false;  // Where only generating gives any, that is done.
  std::string reference;           // A model, as for `find_model`, or empty for that of the run or the adapter.
};

// Scores the recipe's validation set.
eval::Report evaluate(const ModelInUse& model, const ScoringOptions& options);

}  // namespace shardtune::infer
