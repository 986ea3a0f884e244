#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "infer/chat_session.h"
#include "infer/json_request.h"

namespace shardtune::infer {

// What a request wants for each of its prompts.
struct Choices {
  int64_t per_prompt = 1;
  std::optional<int64_t> likeliest;  // As in ChatSession::Listeners.
  bool echoes = false;               // Each choice begins with its prompt.
};

struct WrittenPrompt {
  ChatSession::Prompt prompt;
  std::string text;  // If the answer continues it.
};

// The events of a request's choices. They are all written at once, and the reader hears one after another.
class ChoiceEvents : public std::enable_shared_from_this<ChoiceEvents> {
 public:
  static std::shared_ptr<ChoiceEvents> start(ChatSession& session, std::span<const WrittenPrompt> prompts,
                                             const Choices& choices, ChatSession::Style style, Reader reader);

  ChoiceEvents(const Choices& choices, size_t prompts, Reader reader);

  bool is_over() const { return is_over_; }
  void fail(const std::exception_ptr& failure);

 private:
  struct Echo {
    Json event;
    bool is_whole = true;
  };
  struct Choice {
    std::vector<Json> unheard;
    Json end;  // Null until it has ended.
    bool has_begun = false;
  };

  ChatSession::Listeners listeners();
  void start_echo(ChatSession& session, size_t index, const WrittenPrompt& prompt);
  void start_choice(ChatSession& session, size_t index, const WrittenPrompt& prompt, const ChatSession::Style& style);
  void tell();

  Choices wanted_;
  Reader reader_;
  std::vector<Echo> echoes_;  // By prompt.
  std::vector<Choice> choices_;
  size_t heard_ = 0;  // The choices that the reader has heard to their end.
  bool is_over_ = false;
};

}  // namespace shardtune::infer
