#include "comparison/trial.h"

#include <algorithm>
#include <cmath>

#include "base/quantity.h"
#include "data/text_tools.h"
#include "generate/generator.h"
#include "plan/planner.h"
#include "plan/sharing.h"

namespace shardtune::comparison {
namespace {

constexpr int64_t kAnswersAtOnce = 32;
constexpr int64_t kMostCacheBytes = int64_t{1} << 29;
constexpr double kShareOfScoring = 0.3;  // Of the time of a model that also answers.

using OnProgress = std::function<void(double done)>;

int64_t longest_of(const Rows& rows) {
  int64_t longest = 1;
  for (const Row& row : rows.all) {
    int64_t tokens = 0;
    for (const unit::Sequence& sequence : row.sample) tokens += std::ssize(sequence.ids);
    longest = std::max({longest, tokens, std::ssize(row.prompt_ids) + row.most_tokens});
  }
  return longest;
}

void add_outputs(const Rows& rows, step::Stepper& stepper, Attempts& attempts, const OnProgress& on_progress) {
  std::vector<unit::Sample> samples;
  for (const Row& row : rows.all) {
    if (!row.sample.empty()) samples.push_back(row.sample);
  }
  if (samples.empty()) return;
  const std::vector<double> outputs = stepper.score(samples, [&](int64_t done, int64_t passes) {
    on_progress(static_cast<double>(done) / static_cast<double>(passes));
  });
  if (!std::ranges::all_of(outputs, [](double value) { return std::isfinite(value); }))
    throw RunError("the model's output is not finite; train again with a lower optimizer.lr");
  const int64_t width = std::ssize(outputs) / std::ssize(samples);
  auto next = outputs.begin();
  for (size_t i = 0; i < attempts.size(); ++i) {
    if (rows.all[i].sample.empty()) continue;
    attempts[i].outputs.assign(next, next + width);
    next += width;
  }
}

generate::Room room_for(std::span<const generate::Request> requests, const model::Config& config, ops::DType compute) {
  std::vector<int64_t> lengths(requests.size());
  std::ranges::transform(requests, lengths.begin(),
                         [](const generate::Request& one) { return std::ssize(one.prompt) + one.max_tokens; });
  int64_t at_once = kAnswersAtOnce;
  while (at_once > 1 && generate::Room::for_any(lengths, at_once).bytes(config, compute) > kMostCacheBytes) --at_once;
  return generate::Room::for_any(lengths, at_once);
}

std::vector<generate::Request> requests_for(const Rows& rows) {
  std::vector<generate::Request> requests;
  for (const Row& row : rows.all) {
    if (row.most_tokens > 0) requests.push_back({row.prompt_ids, row.most_tokens});
  }
  return requests;
}

// Rewards see the text as training gave it to them, with its white space.
void add_answers(const Trial& trial, std::span<const generate::Completion> completions, Attempts& attempts) {
  for (size_t i = 0, next = 0; i < attempts.size(); ++i) {
    const Row& row = trial.rows.all[i];
    if (row.most_tokens == 0) continue;
    const generate::Completion& completion = completions[next++];
    const auto context = row.continues ? std::span(row.prompt_ids) : std::span<const int32_t>();
    const generate::CompletionText::Decoded decoded = trial.text->decode(completion.tokens, context);
    Attempt& attempt = attempts[i];
    attempt.answer = data::trimmed(decoded.text);
    attempt.is_cut = !completion.stop_token && !decoded.stopped;
    attempt.ids = completion.tokens;
    if (completion.stop_token) attempt.ids.push_back(*completion.stop_token);
    if (trial.rewards != nullptr && row.asked)
      trial.rewards->submit(static_cast<int64_t>(i), *row.asked, {{decoded.text, attempt.ids}});
  }
  if (trial.rewards == nullptr) return;
  for (const auto& [index, group] : trial.rewards->collect([] {}).groups) attempts[index].reward = group.front().total;
}

}  // namespace

Attempts Trial::run(const infer::ModelInUse& model, const std::string& name) const {
  on_progress(0, "loading " + name);
  const planning::ModelSettings settings(model.recipe);
  const infer::InferenceModel loaded(settings, model);
  const model::Config& config = loaded.architecture().config;
  const int64_t longest = longest_of(rows);
  planning::EngineOptions options = infer::inference_options(model.recipe, longest);
  if (planning::may_share_prefixes({}, loaded.architecture(), nullptr, longest, /*balances_experts=*/false))
    planning::share_prefixes(options);
  const std::vector<generate::Request> requests = requests_for(rows);
  const double share = requests.empty() ? 1 : kShareOfScoring;

  Attempts attempts(rows.all.size());
  std::vector<generate::Completion> completions;
  const auto work = [&](planning::Engine& engine, comm::Group& group) {
    add_outputs(rows, engine.stepper, attempts, [&](double done) { on_progress(share * done, "scoring " + name); });
    if (requests.empty()) return;
    generate::Listeners listeners{.on_pass = [&](int64_t finished) {
      on_progress(share + (1 - share) * static_cast<double>(finished) / static_cast<double>(requests.size()),
                  fmt::format("{} has answered {} of {}", name, finished, counted(std::ssize(requests), "row")));
    }};
    if (!text->format().stop_text().empty())
      listeners.on_token = [&](size_t /*request*/, auto so_far) { return !text->decode(so_far).stopped; };
    generate::Generator generator(config, engine.decoder, *engine.kernels,
                                  room_for(requests, config, options.decoder.compute));
    completions = generator.complete(requests, text->stop_tokens(), {}, group, listeners);
  };
  // Only a head's outputs are asked of the objective, and never its loss.
  const objective::Loss loss = has_head(rows.kind) ? objective::Loss::kRegression : objective::Loss::kCrossEntropy;
  loaded.run(options, work, objective::make_objective({.name = loss}, config.head.outputs));
  add_answers(*this, completions, attempts);
  return attempts;
}

bool fits_in_memory(const infer::ModelInUse& model, int64_t longest_sample) {
  const infer::InferenceModel loaded(planning::ModelSettings(model.recipe), model);
  const planning::EngineOptions options = infer::inference_options(model.recipe, longest_sample);
  const bool on_gpu = options.store.on_gpu;
  const auto footprint = planning::Footprint::of(loaded.architecture(), options, {}, {.gpu = on_gpu}, 0);
  return on_gpu ? footprint.peak_device_bytes() + kMostCacheBytes <= planning::usual_gpu_memory_limit(1)
                : footprint.peak_host_bytes() + kMostCacheBytes <= planning::usual_memory_limit(1);
}

}  // namespace shardtune::comparison
