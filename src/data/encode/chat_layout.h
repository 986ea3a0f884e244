#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "data/encode/part_format.h"
#include "data/encode/template_habits.h"

namespace shardtune::data {

struct SampleText {
  std::string text;
  std::vector<text::TextSpan> trained;
};

struct LaidOutChat {
  std::vector<SampleText> samples;  // In the order of their last answers. Never empty.
  std::optional<bool> thinking;     // enable_thinking for the last answer, if it was set.
};

// Lays chats out by one rule: each answer is trained once, after the template's generation prompt for the messages
// before it, whole, and through what stops generation. Answers share a sample wherever one's text begins another's.
class ChatLayout {
 public:
  // Throws InputError for a template in which answers cannot be found.
  ChatLayout(text::ChatTemplate chat_template, const text::Tokenizer& tokenizer);

  const TemplateHabits& habits() const { return habits_; }

  // Throws InputError if the template raises, or leaves out something that the chat holds.
  LaidOutChat lay_out(Json messages, Json variables, const ChatRules& rules, std::optional<bool> thinking) const;

  // What a sample holds before the answer to `messages`.
  std::string prompt_after(Json messages, std::optional<bool> thinking) const;

  // The same with the template's `variables`. Throws InputError if it leaves out a message, the tools or the documents.
  std::string whole_prompt_after(Json messages, Json variables, std::optional<bool> thinking) const;

  // The sample of a prompt that has the template's markers around it already, or nothing for any other.
  std::optional<SampleText> as_it_is(std::string_view prompt, std::string_view answer) const;

 private:
  void fit(Json& messages, Json& variables) const;
  void check_nothing_is_lost(const Json& before, size_t first, const Json& variables, std::string_view prompt) const;
  size_t start_of_answer(std::string_view prompt) const;

  text::ChatTemplate template_;
  TemplateHabits habits_;
  std::string bos_;
};

}  // namespace shardtune::data
