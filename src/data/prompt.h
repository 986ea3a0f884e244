#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/json.h"

namespace shardtune::data {

// The decimal mark of a file's answers, which decides whether 1,250 is over a thousand.
enum class Decimals : uint8_t { kPoint, kComma, kUnknown };

// What a reward may know of a sample of Task::kPrompts.
struct Prompt {
  // The texts that count as right. None if the row has no answer.
  std::vector<std::string> accepted() const {
    return expected.empty() || !alternatives.empty() ? alternatives : std::vector{expected};
  }

  Json prompt;             // A text if the row's prompt is one, and otherwise a list of messages, as TRL passes it.
  std::string expected;    // The row's own answer. Empty if it has none.
  Json row;                // All its columns, after data.rename.
  std::string place;       // As in "train.jsonl, line 7".
  bool continues = false;  // A completion is the rest of the same text, and no turn of a chat.
  std::vector<std::string> alternatives;  // If `expected` spells a list of texts.
  Decimals decimals = Decimals::kPoint;
};

}  // namespace shardtune::data
