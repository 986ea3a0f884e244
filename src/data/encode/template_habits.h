#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "base/json_fwd.h"
#include "data/schema/reasoning.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace shardtune::data {

// Stands for a message's content. Digits pass unchanged through whatever a template does to text.
inline constexpr std::string_view kStandIn = "73059182640591738246";

// What a chat template does with answers, reasoning and tools, as small sample chats show it.
struct TemplateHabits {
  // Throws InputError if it does not write an answer once, after its question.
  static TemplateHabits of(const text::ChatTemplate& chat_template, const text::Tokenizer& tokenizer);

  // What stops the generation of an answer.
  struct Ending {
    std::string text;
    bool is_written = true;  // When the chat ends there. Some templates leave it to the next message.
    std::string after;       // Such as a newline, or a newline and EOS.
  };

  Ending turn;
  Ending call;
  std::string opening;        // Before the first question, or before a system text that it needs.
  std::string before_answer;  // From a question to its answer, without marks of reasoning.
  std::string answer_lead;    // What comes between that and the content.
  bool prompts = true;        // Its generation prompt is what an answer follows.
  bool space_joins_word = false;

  ThoughtMarks marks;
  bool knows_thoughts = false;
  std::string reasoning_key;  // Empty if it reads none.

  bool needs_tools = false;  // It fails unless `tools` is a list.
  bool writes_tool_calls = false;
  bool writes_parallel_calls = false;
  bool writes_text_beside_calls = false;
  bool wants_text_arguments = false;
  bool wants_null_content = false;  // Beside calls, as DeepSeek-V3's does.
  bool wants_short_ids = false;     // Of nine letters and digits.
};

}  // namespace shardtune::data
