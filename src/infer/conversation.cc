#include "infer/conversation.h"

#include <algorithm>

#include "base/json.h"
#include "base/log.h"
#include "base/quantity.h"
#include "data/schema/messages.h"
#include "data/text_tools.h"
#include "infer/chat_session.h"
#include "infer/labeller.h"

namespace shardtune::infer {
namespace {

std::string print_answer(ChatSession& session, const ChatSession::Prompt& prompt, const Printer& print) {
  ChatSession::Answer answer;
  const auto on_text = [&](std::string_view text, auto /*scores*/) {
    if (!text.empty()) print(text);
  };
  session.start(prompt, session.style(),
                {.on_text = on_text, .on_end = [&](const ChatSession::Answer& whole) { answer = whole; }});
  while (session.batch().size() > 0) session.batch().advance();
  session.style().reseed();
  print("\n");
  if (answer.is_cut) log::info("stopped at --max-tokens {}", answer.tokens);
  return answer.text;
}

// Forgets the oldest turns until the model's positions leave room for an answer.
generate::Tokens prompt_that_fits(const ChatSession& session, int64_t max_tokens, Json& messages) {
  const int64_t longest = session.max_positions() - std::min(max_tokens, session.max_positions() / 2);
  const int64_t first = std::ssize(session.opening());
  generate::Tokens prompt = session.format().prompt_after(messages);
  int64_t forgotten = 0;
  for (; std::ssize(prompt) > longest && std::ssize(messages) > first + 1; ++forgotten) {
    messages.erase(messages.begin() + first, messages.begin() + first + 2);
    prompt = session.format().prompt_after(messages);
  }
  if (forgotten > 0) {
    log::info("forgot the oldest {}, to stay within the model's {} tokens", counted(forgotten, "exchange"),
              format_count(session.max_positions()));
  }
  return prompt;
}

// The text goes in as the samples did: as it is, unless the model is a run on chats.
void print_label(const ModelInUse& model, const ChatSession& session, const Decoding& decoding, const Json& messages,
                 const Printer& print) {
  warn_of_flags_for_text(model, decoding);
  const generate::Tokens tokens = was_trained_on_chats(model)
                                      ? session.format().head_input_of_chat(messages, Json::object())
                                      : session.format().head_input(messages);
  session.check(tokens);
  with_labeller(model, session.settings(), std::ssize(tokens), [&](const Labeller& label) {
    const std::span<const int32_t> text = tokens;
    print(label_as_text(label({&text, 1}).front()) + "\n");
  });
}

}  // namespace

void check_raw_has_no_system(bool raw, const Decoding& decoding) {
  if (raw && decoding.system)
    throw InputError("--raw skips the template, and so has no place for --system; leave one out");
}

void generate_text(const ModelInUse& model, const Decoding& decoding, const std::string& prompt, bool raw,
                   const Printer& print) {
  check_raw_has_no_system(raw, decoding);
  ChatSession session(model, decoding);
  Json messages = session.opening();
  messages.push_back(data::make_message("user", prompt));
  if (session.settings().config.head.outputs > 0) return print_label(model, session, decoding, messages, print);
  const generate::Tokens tokens = raw ? session.format().raw_prompt(prompt) : session.format().prompt_after(messages);
  session.check(tokens);
  session.with_model({}, [&] { print_answer(session, {{tokens, decoding.max_tokens}, raw}, print); });
}

void chat(const ModelInUse& model, const Decoding& decoding, const std::function<std::optional<std::string>()>& read,
          const Printer& print) {
  ChatSession session(model, decoding);
  session.check_can_chat();
  Json messages = session.opening();
  session.with_model({}, [&] {
    while (const std::optional<std::string> line = read()) {
      if (data::is_blank(*line)) continue;
      if (data::trimmed(*line) == "/exit") return;
      if (data::trimmed(*line) == "/clear") {
        messages = session.opening();
        continue;
      }
      messages.push_back(data::make_message("user", *line));
      const generate::Tokens prompt = prompt_that_fits(session, decoding.max_tokens, messages);
      session.check(prompt);
      messages.push_back(
          data::make_message("assistant", print_answer(session, {{prompt, decoding.max_tokens}}, print)));
    }
  });
}

}  // namespace shardtune::infer
