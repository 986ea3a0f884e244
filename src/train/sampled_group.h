#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/json.h"
#include "generate/generator.h"
#include "objective/options.h"
#include "reward/rewards.h"

namespace shardtune::training {

// A sampled completion, and what it earned.
struct Rollout {
  generate::Tokens tokens;       // With the stop token, if it has one.
  std::vector<float> log_probs;  // Of each.
  double entropy = 0;            // Summed over them.
  bool is_cut_off = false;
  std::string text;
  reward::Score score;
};

// The completions of one prompt.
struct SampledGroup {
  std::vector<Rollout> rollouts;
  Json logged = Json::object();  // What reward functions measured beside their rewards.
};

// By the prompt's place in its round.
using SampledGroups = std::map<int64_t, SampledGroup>;

// For other ranks and replicas. Every value reads back exactly.
std::string to_bytes(const SampledGroups& groups);
SampledGroups groups_from(const std::string& bytes);

// Each completion's, in order.
std::vector<std::optional<double>> total_rewards(const SampledGroups& groups);

// A round's part of a line of metrics.jsonl.
Json figures_of(const SampledGroups& groups, const objective::ObjectiveOptions& objective);

// A group's lines of a file in RunFolder::kCompletions. `advantages` are its own.
std::string completion_lines(int64_t place, const SampledGroup& group, const data::Prompt& prompt,
                             std::span<const double> advantages, const objective::ObjectiveOptions& objective);

}  // namespace shardtune::training
