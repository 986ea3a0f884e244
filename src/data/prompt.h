#pragma once

#include <string>

#include "base/json.h"

namespace shardtune::data {

// What a reward may know of a sample of Task::kPrompts.
struct Prompt {
  Json prompt;             // A text if the row's prompt is one, and otherwise a list of messages, as TRL passes it.
  std::string expected;    // The row's own answer. Empty if it has none.
  Json row;                // All its columns, after data.rename.
  std::string place;       // As in "train.jsonl, line 7".
  bool continues = false;  // A completion is the rest of the same text, and no turn of a chat.
};

}  // namespace shardtune::data
