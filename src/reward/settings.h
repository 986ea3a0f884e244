#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "data/store/dataset.h"
#include "objective/options.h"
#include "recipe/eval_options.h"

// What the recipe's reward keys mean, and whether they can work.
namespace shardtune::reward {

// One item of `objective.reward`.
struct Entry {
  // From kCommand on, they are the user's own code.
  enum class Kind { kExactMatch, kNumber, kPattern, kJson, kLength, kJudge, kCommand, kPassed, kImported };

  // Throws InputError.
  static Entry parse(const std::string& text);

  Kind kind;
  std::string name;   // Of the built-in reward, or of the function.
  std::string where;  // The file or the module of a function that is imported.
};

// Settles `auto` by the answers of the prompts, and adds `command` if there is one. Throws InputError.
objective::RewardOptions resolve(objective::RewardOptions options, const data::Dataset& prompts);

// Throws InputError unless the resolved rewards can score completions of these prompts. It starts no program.
void check(const objective::ObjectiveOptions& objective, const recipe::EvalOptions& eval, const data::Dataset& prompts);

// A different name for each entry, and the metric that is a reward's mean, as in "rewards/number".
std::vector<std::string> names_of(const objective::RewardOptions& options);
std::string metric_of(std::string_view name);

bool has(const objective::RewardOptions& options, Entry::Kind kind);

// Where this is set, `check` refuses a command and functions that would be imported. The studio sets it, since a run
// that it resumes may be anybody's.
constexpr const char* kNoCodeVariable = "SHARDTUNE_NO_REWARD_CODE";

}  // namespace shardtune::reward
