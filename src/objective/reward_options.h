#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shardtune::objective {

// The recipe's `objective.reward` and the keys that go with it.
struct RewardOptions {
  // Built-in rewards, `command`, and Python functions as WHERE:NAME. Empty for auto, which reward::resolve settles.
  std::vector<std::string> entries;
  std::vector<double> weights;       // One for each entry, or none if all are 1.
  std::vector<std::string> command;  // A line for the shell, or a program and its arguments.
  std::string pattern;
  int64_t length = 0;           // In tokens.
  int64_t timeout_ms = 60'000;  // For one completion.
};

}  // namespace shardtune::objective
