#include "eval/prompt_answers.h"

#include <algorithm>

#include "base/progress.h"
#include "base/quantity.h"

namespace shardtune::eval {
namespace {

int64_t completed_prompts(const data::Dataset& prompts, const recipe::EvalOptions& options) {
  return std::min(options.answers.value_or(prompts.size()), prompts.size());
}

}  // namespace

int64_t completion_limit(const recipe::EvalOptions& options, const objective::ObjectiveOptions& objective) {
  const int64_t asked = options.max_tokens.value_or(objective.max_tokens);
  // Distillation takes the loss of each completion, in the room that training has for one.
  return objective.name == objective::Loss::kGrpo ? asked : std::min(asked, objective.max_tokens);
}

generate::Room prompt_room(const data::Dataset& prompts, const recipe::EvalOptions& options,
                           const objective::ObjectiveOptions& objective, int ranks) {
  std::vector<int64_t> rows(completed_prompts(prompts, options));
  for (int64_t i = 0; int64_t& needed : rows) needed = prompts[i++].size() + completion_limit(options, objective);
  return generate::Room::for_any(rows, std::min(options.batch, ceil_div(std::ssize(rows), ranks)));
}

std::vector<generate::Request> prompt_requests(const data::Dataset& prompts, const recipe::EvalOptions& options,
                                               const objective::ObjectiveOptions& objective, int64_t context) {
  std::vector<generate::Request> requests(completed_prompts(prompts, options));
  for (int64_t i = 0; generate::Request& request : requests) {
    const std::span<const int32_t> prompt = prompts[i++].input_ids;
    request.prompt.assign(prompt.begin(), prompt.end());
    request.max_tokens = std::min(completion_limit(options, objective), context - std::ssize(prompt));
  }
  return requests;
}

std::vector<reward::Completion> complete_prompts(const data::Dataset& prompts,
                                                 std::span<const generate::Request> requests,
                                                 const generate::CompletionText& text, generate::Generator& generator,
                                                 comm::Group& group, reward::Rewards* rewards,
                                                 const std::function<void()>& between_passes) {
  const auto as_written = [&](size_t request, const generate::Completion& completion) {
    const bool continues = prompts.prompt(static_cast<int64_t>(request)).continues;
    const auto context = continues ? std::span(requests[request].prompt) : std::span<const int32_t>();
    reward::Completion written{text.decode(completion.tokens, context).text, completion.tokens};
    if (completion.stop_token) written.ids.push_back(*completion.stop_token);
    return written;
  };
  Progress progress("answer", std::ssize(requests));
  const auto show = [&](int64_t done) { progress.update(done, fmt::format("{}/{} prompts", done, requests.size())); };
  generate::Listeners listeners;
  listeners.on_pass = [&](int64_t finished) {
    between_passes();
    if (finished > 0 && finished < std::ssize(requests)) show(finished);
  };
  if (!text.format().stop_text().empty()) {
    listeners.on_token = [&](size_t /*request*/, std::span<const int32_t> so_far) {
      return !text.decode(so_far).stopped;
    };
  }
  if (rewards != nullptr) {
    rewards->discard();
    listeners.on_completion = [&](size_t request, const generate::Completion& completion) {
      const auto index = static_cast<int64_t>(request);
      rewards->submit(index, prompts.prompt(index), {as_written(request, completion)});
    };
  }
  const std::vector<generate::Completion> all = generator.complete(requests, text.stop_tokens(), {}, group, listeners);
  show(std::ssize(all));
  std::vector<reward::Completion> written(all.size());
  for (size_t i = 0; i < all.size(); ++i) written[i] = as_written(i, all[i]);
  return written;
}

}  // namespace shardtune::eval
