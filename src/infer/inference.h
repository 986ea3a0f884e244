#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>

#include "infer/inference.h"
#include "plan/engine.h"
#include "recipe/recipe.h"
#include "run/past_run.h"

// Runs a model without training it: the verbs `eval`, `generate` and `chat`. This file finds the model and loads it.
namespace shardtune::infer {

enum class Use : uint8_t { kScore, kGenerate, kAnswerRows };

struct ModelInUse {
  recipe::Recipe recipe;
  // If the model is a run or a checkpoint, which lends its objective and data settings:
  fs::path run;
  std::optional<run::TrainedWeights> trained;  // A checkpoint's. The recipe then names what the run started from.
  std::string run_data_digest;
  data::Task run_task = data::Task::kAuto;  // For which it read that data.
  std::optional<data::DataOptions> without_run_columns;
};

// `model` is a model folder, a Hub id, an adapter folder, a run or a checkpoint. Warns of overrides that `use` does not
// heed.
ModelInUse find_model(const std::string& model, std::span<const std::string> overrides, Use use);

// For one rank. `longest_sample` is the most tokens that must run at once.
planning::EngineOptions inference_options(const recipe::Recipe& recipe, int64_t longest_sample);

// The weights of a model to score or generate with: fetched and checked, but not yet read.
class InferenceModel {
 public:
  InferenceModel(const planning::ModelSettings& settings, const ModelInUse& model);

  const model::Architecture& architecture() const { return files_.architecture; }

  // Reads the weights on one rank, and frees them after `work`.
  void run(const planning::EngineOptions& options, const std::function<void(planning::Engine&, comm::Group&)>& work,
           std::unique_ptr<objective::Objective> objective = objective::make_objective({}, 0)) const;

  // The same as one of the ranks of `group`, all of which call it.
  void run_on(comm::Group& group, const planning::EngineOptions& options,
              const std::function<void(planning::Engine&)>& work,
              std::unique_ptr<objective::Objective> objective = objective::make_objective({}, 0)) const;

 private:
  planning::ModelFiles files_;
  std::optional<run::TrainedWeights> trained_;  // What it holds replaces the files' values.
};

}  // namespace shardtune::infer
