#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "base/json_fwd.h"
#include "text/chat_template.h"
#include "text/tokenizer.h"

namespace shardtune::data {

// Finds an assistant's turn in the text that a template wrote for a whole chat.
//
// Searching that text for the answer or for the template's markers would go wrong: templates trim and rewrite
// answers, and messages may quote each other or the markers. So the locator renders variants of the chat, with a
// message left out or replaced, and accepts a position only if the variant agrees with the real text around it.
class AnswerLocator {
 public:
  // Learns from small sample chats how the template opens and closes an answer. Throws InputError if it cannot.
  AnswerLocator(text::ChatTemplate chat_template, const text::Tokenizer& tokenizer);

  // The bytes of `rendered` from the end of the generation prompt before messages[index] through its end of turn.
  // Throws InputError if no variant confirms them.
  text::TextSpan locate(const Json& messages, const Json& variables, std::string_view rendered, size_t index) const;

  // What a sample holds before the answer to `messages`.
  std::string text_before_answer(const Json& messages) const;

  // What closes a chat's last answer, such as "<|im_end|>". Blank if the template has no such marker.
  const std::string& end_of_turn() const { return end_of_turn_; }

 private:
  struct Turn;
  struct Halves {
    std::string before;
    std::string after;
  };

  void learn(const Json& question, const text::Tokenizer& tokenizer);

  std::optional<size_t> find_begin(const Turn& turn) const;
  std::optional<size_t> begin_after_prompt(const Turn& turn) const;
  std::optional<size_t> begin_after_previous_message(const Turn& turn) const;
  std::optional<size_t> begin_of_stand_in(const Turn& turn) const;
  std::optional<size_t> skip_prompt(std::string_view rendered, size_t position, std::string_view prompt) const;

  std::optional<size_t> find_end(const Turn& turn, size_t begin) const;
  std::optional<size_t> end_of_stand_in(const Turn& turn) const;
  std::optional<size_t> end_as_last_turn(const Turn& turn, size_t begin) const;

  // Both give nothing if the template refuses the chat; the second also unless it writes the marker exactly once.
  std::optional<std::string> try_render(const Json& messages, bool add_prompt, const Json& variables) const;
  std::optional<Halves> render_around_marker(const Json& messages, bool add_prompt, const Json& variables) const;

  text::ChatTemplate template_;
  std::string generation_prompt_;  // What add_generation_prompt adds.
  std::string unprompted_header_;  // The role header, if the template ignores add_generation_prompt.
  std::string end_of_turn_;
  std::string end_of_earlier_turn_;  // Differs only where end_of_turn_ is kept for the last turn.
  std::string after_last_turn_;      // Such as a newline, or a newline and EOS.
  bool space_joins_word_ = false;
};

}  // namespace shardtune::data
