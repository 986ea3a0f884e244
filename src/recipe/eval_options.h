#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace shardtune::recipe {

// The recipe's `eval` section.
struct EvalOptions {
  // Patience goes by the loss, or the reward, unless it is given another metric.
  std::string best_metric() const { return !best.empty() || !patience ? best : has_rewards ? "reward" : "loss"; }

  std::vector<std::string> metrics;  // Beside those that cost nothing.
  std::string best;                  // The metric that picks the best checkpoint, or empty.
  std::optional<int64_t> patience;   // Validations without a better one that end the run.
  std::optional<int64_t> answers;    // How many samples get a generated answer. Empty for all.
  std::optional<int64_t> max_tokens;
  int64_t batch = 16;
  std::string judge_url;
  std::string judge_model;
  std::string judge_prompt;  // A file, or empty for the usual one.
  int64_t judge_timeout_ms = 120'000;

  bool has_rewards = false;  // Follows objective.name: validation gives rewards, and no loss.
};

}  // namespace shardtune::recipe
