#pragma once

#include <chrono>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "quorum/share.h"
#include "train/group_sampler.h"
#include "unit/owned_sequence.h"

namespace shardtune::training {

// The samples of a run that trains on its own completions. A round samples a group for each of a step's prompts, and
// serves objective.updates steps. If those are several, it is kept in the store's carried values, and so is in every
// checkpoint and goes to a replica that heals. Every rank makes the same calls.
class SamplingRounds {
 public:
  static int64_t carried_floats(const PreparedRun& run);

  SamplingRounds(const PreparedRun& run, planning::Engine& engine, comm::Group& group, reward::Rewards* rewards,
                 std::function<void()> between_passes);

  // Such a step needs `sample`, and then `accept`.
  bool begins_round(int64_t step) const { return (step - 1) % objective_.steps_per_round() == 0; }

  // The groups of a replica's share of the prompts. It samples only those that it has not seen for this step.
  std::string sample(int64_t step, const quorum::Share& share);

  // Takes the shares of all. It writes the carried values, so nothing may be reading the state.
  void accept(int64_t step, std::span<const std::string> shares);

  // After the weights were replaced.
  void forget() { step_ = 0; }

  // Valid until the next call.
  std::vector<unit::Sample> samples_of(int64_t step);

  // Of the step that was just committed. The second is empty for most steps.
  Json figures(int64_t step) const;
  std::string completions_to_show(int64_t step) const;
  void warn_if_nothing_is_learnt(int64_t step);

 private:
  struct Text {
    unit::OwnedSequence sequence;
    std::vector<float> log_probs;
    float advantage = 0;
  };

  int64_t round_of(int64_t step) const { return (step - 1) / objective_.steps_per_round() + 1; }
  std::vector<double> advantages() const;
  void carry() const;
  void read_carried(int64_t round);

  const PreparedRun& run_;
  const objective::ObjectiveOptions& objective_ = run_.plan.objective;
  planning::Engine& engine_;
  GroupSampler sampler_;

  int64_t step_ = 0;  // Whose weights sampled `groups_`.
  SampledGroups groups_;
  std::chrono::duration<double> spent_{};
  std::vector<Text> texts_;
  int64_t barren_rounds_ = 0;
};

}  // namespace shardtune::training
