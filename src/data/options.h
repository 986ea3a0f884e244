#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace shardtune::data {

enum class Format { kAuto, kText, kPromptAnswer, kMessages, kTokens, kPreference };

// What the objective needs of a row.
enum class Task { kAuto, kNextToken, kPreference, kClass, kNumber };

// The recipe's `data` section.
struct DataOptions {
  bool is_labelled() const { return task == Task::kClass || task == Task::kNumber; }

  std::string train;               // Empty if not given.
  std::string validation;          // A file, or empty.
  double validation_fraction = 0;  // The share of `train` to hold out instead, or 0.
  Format format = Format::kAuto;
  std::string prompt;  // A column, or empty to find it.
  std::string answer;  // Likewise, and the next two.
  std::string rejected;
  std::string label;
  std::string chat_template = "auto";  // auto, none or a .jinja file.
  int64_t max_length = 2048;
  bool shuffle = true;

  Task task = Task::kAuto;           // Follows `objective.name`.
  std::vector<std::string> classes;  // Those of the model's head, if it has one.
  int64_t padding_id = -1;           // A head reads the last token that is not this one, as in transformers.
};

}  // namespace shardtune::data
