#pragma once

#include <cstdint>
#include <string>

namespace shardtune::data {

enum class Format { kAuto, kText, kPromptAnswer, kMessages, kTokens };

// The recipe's `data` section.
struct DataOptions {
  std::string train;               // Empty if not given.
  std::string validation;          // A file, or empty.
  double validation_fraction = 0;  // The share of `train` to hold out instead, or 0.
  Format format = Format::kAuto;
  std::string prompt;                  // A column, or empty to find it.
  std::string answer;                  // Likewise.
  std::string chat_template = "auto";  // auto, none or a .jinja file.
  int64_t max_length = 2048;
  bool shuffle = true;
};

}  // namespace shardtune::data
