#include "train/group_sampler.h"

#include <algorithm>

#include "base/profile.h"
#include "base/random.h"
#include "data/prompt.h"

namespace shardtune::training {

GroupSampler::GroupSampler(const PreparedRun& run, planning::Engine& engine, comm::Group& group,
                           reward::Rewards* rewards, std::function<void()> between_passes)
    : run_(run),
      engine_(engine),
      group_(group),
      rewards_(rewards),
      between_passes_(std::move(between_passes)),
      text_(run.data.format,
            planning::folder_with("generation_config.json", run.settings.source, planning::as_recipe(run.plan))) {}

SampledGroups GroupSampler::sample(int64_t round, std::span<const int64_t> places) const {
  if (places.empty()) return {};
  const std::vector<int64_t> indices = run_.order.samples(round);
  const int64_t size = objective_.completions();
  if (rewards_ != nullptr) rewards_->discard();

  SampledGroups groups;
  std::vector<int64_t> ended(places.size());
  generate::Listeners listeners;
  listeners.on_completion = [&](size_t request, const generate::Completion& completion) {
    const int64_t place = places[request / size];
    std::vector<Rollout>& rollouts = groups[place].rollouts;
    rollouts.resize(size);
    rollouts[request % size] = as_rollout(completion, indices[place]);
    if (++ended[request / size] < size || rewards_ == nullptr) return;
    std::vector<reward::Completion> whole;
    whole.reserve(size);
    for (const Rollout& rollout : rollouts) whole.push_back({rollout.text, rollout.tokens});
    rewards_->submit(place, run_.data.train.prompt(indices[place]), std::move(whole));
  };
  listeners.on_pass = [&](int64_t /*finished*/) { between_passes_(); };
  if (!text_.format().stop_text().empty()) {
    listeners.on_token = [&](size_t /*request*/, std::span<const int32_t> so_far) {
      return !text_.decode(so_far).stopped;
    };
  }
  const generate::Sampling sampling{.temperature = objective_.temperature,
                                    .top_k = objective_.top_k,
                                    .top_p = objective_.top_p,
                                    .seed = run_.plan.seed};
  generate::Generator(run_.files.architecture.config, engine_.decoder, *engine_.kernels, run_.plan.engine.answers)
      .complete(requests_for(round, places), text_.stop_tokens(), sampling, group_, listeners);

  if (objective_.name == objective::Loss::kGrpo) add_scores(groups);
  return groups_from(group_.broadcast(to_bytes(groups)));
}

std::vector<generate::Request> GroupSampler::requests_for(int64_t round, std::span<const int64_t> places) const {
  const std::vector<int64_t> indices = run_.order.samples(round);
  const RandomStream lanes = RandomStream(run_.plan.seed).at("completions").at(round);
  std::vector<generate::Request> requests;
  for (const int64_t place : places) {
    const std::span<const int32_t> prompt = run_.data.train[indices[place]].input_ids;
    const int64_t most = std::min(objective_.max_tokens, run_.plan.data.context - std::ssize(prompt));
    for (int64_t number = 0; number < objective_.completions(); ++number)
      requests.push_back({{prompt.begin(), prompt.end()}, most, lanes.at(place).bits(number)});
  }
  return requests;
}

Rollout GroupSampler::as_rollout(const generate::Completion& completion, int64_t index) const {
  const data::Dataset& prompts = run_.data.train;
  const auto context = prompts.prompt(index).continues ? prompts[index].input_ids : std::span<const int32_t>();
  generate::CompletionText::Decoded decoded = text_.decode(completion.tokens, context);
  Rollout rollout{completion.tokens, completion.log_probs, completion.entropy,
                  /*is_cut_off=*/!completion.stop_token && !decoded.stopped, std::move(decoded.text)};
  if (completion.stop_token) rollout.tokens.push_back(*completion.stop_token);
  return rollout;
}

void GroupSampler::add_scores(SampledGroups& groups) const {
  reward::on_first_rank(group_, between_passes_, [&](const std::function<void()>& meanwhile) {
    const profile::Span span("rewards", profile::Kind::kPeers);
    const reward::Scores scores = rewards_->collect(meanwhile);
    for (auto& [place, group] : groups) {
      for (size_t i = 0; Rollout& rollout : group.rollouts) rollout.score = scores.groups.at(place)[i++];
      for (const auto& [name, mean] : scores.means.items()) {
        if (name.starts_with("logged/")) group.logged[name] = mean;
      }
    }
  });
}

}  // namespace shardtune::training
