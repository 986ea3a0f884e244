#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// Small synthetic data sets, so that there is something to try for each task. Each is made from word lists and a fixed
// seed, and so is the same everywhere. No prompt occurs twice in one, so any split of it holds out unseen rows.
namespace shardtune::data {

class Dice;

struct SampleSet {
  std::string csv() const;

  std::string name;
  std::string title;
  std::string description;
  std::string task;  // answers, preferences, rewards, classify or number.
  int64_t rows = 0;
  std::vector<std::pair<std::string, std::string>> settings;  // Recipe keys that suit a small chat model.
  std::vector<std::string> columns;                           // The prompt's is the first.
  std::vector<std::string> (*make_row)(Dice& dice, int64_t index) = nullptr;
};

std::span<const SampleSet> sample_sets();

// Null if there is none of that name.
const SampleSet* find_sample_set(std::string_view name);

}  // namespace shardtune::data
