#pragma once

#include <optional>
#include <string>

#include "base/json_fwd.h"
#include "comparison/rows.h"
#include "recipe/recipe.h"

namespace shardtune::comparison {

// What the tuned model is held against: the base model, or for a new head a constant.
struct Rival {
  // The model that a run with this recipe started from, without its attempts.
  static Rival start_of(const recipe::Recipe& recipe);

  std::string label;   // As in "Base model",
  std::string phrase;  // and "the base model".
  Attempts attempts;
};

// The report's `against`, `verdict`, `scores`, `shared_prompt` and `rows`, with the worst row first. `expected` says
// what a row's own answer is, as in "Expected".
Json describe_findings(const Rows& rows, const std::optional<Rival>& rival, const Attempts& tuned,
                       const std::string& expected);

// The same keys for a report without rows.
Json describe_no_findings(const std::string& title, const std::string& text);

}  // namespace shardtune::comparison
