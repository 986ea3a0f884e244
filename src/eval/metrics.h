#pragma once

#include <string_view>

#include "data/options.h"
#include "recipe/eval_options.h"

namespace shardtune::eval {

// Throws InputError for a metric in `eval.metrics` or `eval.best` that such data does not have.
void check_metrics(const recipe::EvalOptions& options, data::Task task);

// Whether either of those keys asks for it.
bool wants(const recipe::EvalOptions& options, std::string_view metric);
bool wants_answers(const recipe::EvalOptions& options);

bool is_better(std::string_view metric, double value, double than);

}  // namespace shardtune::eval
