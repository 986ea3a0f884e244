#pragma once

#include <functional>
#include <vector>

#include "data/store/dataset.h"
#include "eval/report.h"
#include "generate/completion_text.h"
#include "generate/generator.h"
#include "recipe/eval_options.h"

// Having the model write each sample's last answer, greedily, from the tokens before it.
namespace shardtune::eval {

// The last run of trained tokens, as [begin, end). The first token is always left as a prompt.
std::pair<int64_t, int64_t> last_answer(const data::Sample& sample);

// What each of `ranks` ranks needs for that. Nothing if no metric wants answers.
generate::Room answer_room(const data::Dataset& samples, const recipe::EvalOptions& options, int ranks);

// For want of data: every sample has `length` tokens.
generate::Room answer_room(int64_t length, const recipe::EvalOptions& options);

// Every rank makes the same call, gets all the answers, and calls `between_passes`.
std::vector<Answer> write_answers(const data::Dataset& samples, const recipe::EvalOptions& options,
                                  const generate::CompletionText& text, generate::Generator& generator,
                                  comm::Group& group, const std::function<void()>& between_passes);

}  // namespace shardtune::eval
