#include "infer/lent_rewards.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/spelling.h"
#include "recipe/write.h"
#include "reward/settings.h"

namespace shardtune::infer {

objective::RewardOptions rewards_to_score_with(const recipe::Recipe& lent, const recipe::Recipe& asked,
                                               std::span<const std::string> overrides) {
  using Kind = reward::Entry::Kind;
  const auto is_given = [&](const std::string& key) {
    return std::ranges::any_of(overrides, [&](const std::string& word) { return word.starts_with(key + "="); });
  };
  objective::RewardOptions rewards = asked.objective.rewards;
  if (asked.objective.name != objective::Loss::kGrpo && !is_given("objective.reward")) rewards.entries.clear();
  if (rewards.entries != lent.objective.rewards.entries) {
    if (!is_given("objective.reward_weights")) rewards.weights.clear();
    if (!is_given("objective.reward_command") && !reward::has(rewards, Kind::kCommand)) rewards.command.clear();
    if (!is_given("objective.reward_pattern") && !reward::has(rewards, Kind::kPattern)) rewards.pattern.clear();
    if (!is_given("objective.reward_length") && !reward::has(rewards, Kind::kLength)) rewards.length = 0;
  }

  std::vector<std::string> unconfirmed;
  for (const auto& [key, value, may_change] : recipe::key_values(asked)) {
    const bool runs_code = (key == "objective.reward" && reward::has(rewards, Kind::kImported)) ||
                           (key == "objective.reward_command" && !rewards.command.empty());
    if (runs_code && !is_given(key))
      unconfirmed.push_back(recipe::on_one_line(shell_quote(fmt::format("{}={}", key, value))));
  }
  if (unconfirmed.empty()) return rewards;
  throw InputError(
      "the run's rewards would run code, which only you may ask for; if you trust it, add {}, or else name others with "
      "objective.reward",
      fmt::join(unconfirmed, " "));
}

}  // namespace shardtune::infer
