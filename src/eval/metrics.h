#pragma once

#include <string_view>

#include "data/options.h"
#include "objective/options.h"
#include "recipe/eval_options.h"

namespace shardtune::eval {

// Throws InputError for a metric in `eval.metrics` or `eval.best` that neither such data nor the caller has, and for
// one of the caller's whose name is taken. The objective's rewards have been resolved.
void check_metrics(const recipe::EvalOptions& options, data::Task task, const objective::ObjectiveOptions& objective);

// Whether either of those keys asks for it.
bool wants(const recipe::EvalOptions& options, std::string_view metric);

// Whether the metric is computed from answers, as all of the caller's are, and whether any that is wanted is.
bool is_of_answers(std::string_view metric);
bool wants_answers(const recipe::EvalOptions& options);

bool is_of_caller(std::string_view metric);

bool is_greater_better(std::string_view metric);
bool is_better(std::string_view metric, double value, double than);

}  // namespace shardtune::eval
