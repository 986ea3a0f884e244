#pragma once

#include <functional>
#include <vector>

#include "data/store/dataset.h"
#include "generate/completion_text.h"
#include "generate/generator.h"
#include "objective/options.h"
#include "recipe/eval_options.h"
#include "reward/rewards.h"

// Having the model complete each of a set's prompts, greedily.
namespace shardtune::eval {

// The most tokens in such a completion.
int64_t completion_limit(const recipe::EvalOptions& options, const objective::ObjectiveOptions& objective);

// What each of `ranks` ranks needs for that.
generate::Room prompt_room(const data::Dataset& prompts, const recipe::EvalOptions& options,
                           const objective::ObjectiveOptions& objective, int ranks);

// For the first `eval.answers` prompts, in a model of `context` positions.
std::vector<generate::Request> prompt_requests(const data::Dataset& prompts, const recipe::EvalOptions& options,
                                               const objective::ObjectiveOptions& objective, int64_t context);

// Every rank makes the same call, gets all the completions, and calls `between_passes`. If rank 0 has `rewards`, it
// submits each completion as it ends, under its prompt's index.
std::vector<reward::Completion> complete_prompts(const data::Dataset& prompts,
                                                 std::span<const generate::Request> requests,
                                                 const generate::CompletionText& text, generate::Generator& generator,
                                                 comm::Group& group, reward::Rewards* rewards,
                                                 const std::function<void()>& between_passes);

}  // namespace shardtune::eval
