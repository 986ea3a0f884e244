#pragma once

#include <string>
#include <string_view>

#include "base/json_fwd.h"
#include "text/chat_template.h"

// The reasoning that comes before an answer, in a row and in what a template writes.
namespace shardtune::data {

using text::kReasoningKeys;

// What a template puts around reasoning.
struct ThoughtMarks {
  enum class State { kNone, kOpen, kClosed };

  struct Ending {
    State state = State::kNone;
    size_t begin = 0;  // Where the marks start, or the prompt's length.
  };

  // A generation prompt may begin the answer's reasoning, or write it as empty.
  Ending ending_of(std::string_view prompt) const;

  // Without the marks that a template writes for no reasoning.
  std::string_view after_empty_thought(std::string_view answer) const;

  std::string open = "<think>";
  std::string close = "</think>";
  std::string gap = "\n\n";  // Between `close` and the answer.
};

// Both are views of the message.
struct ReasonedText {
  std::string_view reasoning;
  std::string_view content;
};

// From a key of its own, or else from <think> tags in the content. With `may_lack_opening`, a </think> alone ends it
// too.
ReasonedText split_reasoning(const Json& answer, bool may_lack_opening);

}  // namespace shardtune::data
