#pragma once

#include "data/store/dataset.h"
#include "plan/model_files.h"
#include "plan/plan.h"

// The recipe's `objective` and `eval` sections, held against the data and the model.
namespace shardtune::planning {

// The task before the data is read: a model that has a head lends it its objective and its classes. Throws InputError
// if the request's objective needs a language model.
Task task_for(const recipe::Recipe& request, const ModelSettings& settings);

// With a head for these classes, if the objective has one.
Task with_head(Task task, const std::vector<std::string>& classes);

// With the objective and the head for such samples. Warns of keys that then have no effect.
Task resolve_objective(const Task& asked, const data::Dataset& samples);

// Throws InputError for an `eval` section that cannot work, and warns of keys in it that have no effect.
void check_eval_settings(const recipe::EvalOptions& options, data::Task task,
                         const objective::ObjectiveOptions& objective);

// Whether the reference is this very model with its adapters off.
bool refers_to_base(const objective::ObjectiveOptions& objective, const model::Architecture& model);

}  // namespace shardtune::planning
