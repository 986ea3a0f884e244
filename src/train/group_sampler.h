#pragma once

#include <functional>
#include <span>

#include "generate/completion_text.h"
#include "plan/engine.h"
#include "train/prepared_run.h"
#include "train/sampled_group.h"

namespace shardtune::training {

// Samples completions from the weights that train, and has them rewarded meanwhile. Every rank makes the same calls.
class GroupSampler {
 public:
  // Only rank 0 of a run with rewards has `rewards`.
  GroupSampler(const PreparedRun& run, planning::Engine& engine, comm::Group& group, reward::Rewards* rewards,
               std::function<void()> between_passes);

  // The groups of the prompts at these places of a round. A token's draw comes from the seed, the round, the place, the
  // completion's number and the position. Throws reward::Failed.
  SampledGroups sample(int64_t round, std::span<const int64_t> places) const;

 private:
  std::vector<generate::Request> requests_for(int64_t round, std::span<const int64_t> places) const;
  Rollout as_rollout(const generate::Completion& completion, int64_t index) const;
  void add_scores(SampledGroups& groups) const;

  const PreparedRun& run_;
  const objective::ObjectiveOptions& objective_ = run_.plan.objective;
  planning::Engine& engine_;
  comm::Group& group_;
  reward::Rewards* rewards_;
  std::function<void()> between_passes_;
  generate::CompletionText text_;
};

}  // namespace shardtune::training
