#include "infer/choice_events.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "data/text_tools.h"

namespace shardtune::infer {
namespace {

int64_t characters_in(std::string_view utf8) {
  return std::ranges::count_if(utf8, [](char byte) { return (byte & 0xc0) != 0x80; });
}

// Writes tokens and their scores as OpenAI's chats have them, with the character at which each begins.
class TokenWriter {
 public:
  TokenWriter(const text::Tokenizer& tokenizer, int64_t offset) : tokenizer_(tokenizer), offset_(offset) {}

  Json next(const generate::TokenScores& scores) {
    Json entry = entry_for(scores.token);
    entry["top_logprobs"] = Json::array();
    for (const generate::ScoredToken& other : scores.likeliest) entry["top_logprobs"].push_back(entry_for(other));
    entry["offset"] = offset_;
    if (!tokenizer_.is_special(scores.token.id))
      offset_ += characters_in(generate::bytes_of_token(scores.token.id, tokenizer_));
    return entry;
  }

 private:
  Json entry_for(const generate::ScoredToken& token) const {
    const std::string text = generate::bytes_of_token(token.id, tokenizer_);
    const std::vector<uint8_t> bytes(text.begin(), text.end());
    return {{"token", data::is_utf8(text) ? text : fmt::format("bytes:\\x{:02x}", fmt::join(bytes, "\\x"))},
            {"logprob", token.logprob},
            {"bytes", bytes}};
  }

  const text::Tokenizer& tokenizer_;
  int64_t offset_;
};

}  // namespace

std::shared_ptr<ChoiceEvents> ChoiceEvents::start(ChatSession& session, std::span<const WrittenPrompt> prompts,
                                                  const Choices& choices, ChatSession::Style style, Reader reader) {
  auto events = std::make_shared<ChoiceEvents>(choices, prompts.size(), std::move(reader));
  for (size_t i = 0; i < prompts.size(); ++i) {
    if (choices.echoes) events->start_echo(session, i, prompts[i]);
    for (int64_t choice = 0; choice < choices.per_prompt; ++choice, style.reseed())
      events->start_choice(session, i * choices.per_prompt + choice, prompts[i], style);
  }
  return events;
}

ChoiceEvents::ChoiceEvents(const Choices& choices, size_t prompts, Reader reader)
    : wanted_(choices), reader_(std::move(reader)), echoes_(prompts), choices_(prompts * choices.per_prompt) {}

void ChoiceEvents::fail(const std::exception_ptr& failure) {
  if (!std::exchange(is_over_, true)) reader_.fail(failure);
}

// Their copies keep these events alive for as long as a text of theirs is in the batch.
ChatSession::Listeners ChoiceEvents::listeners() {
  const std::shared_ptr<ChoiceEvents> events = shared_from_this();
  return {.likeliest = wanted_.likeliest,
          .is_given_up = [events] { return events->is_over_ || events->reader_.has_left(); },
          .on_failure = [events](const std::exception_ptr& failure) { events->fail(failure); }};
}

void ChoiceEvents::start_echo(ChatSession& session, size_t index, const WrittenPrompt& prompt) {
  Echo& echo = echoes_[index];
  echo = {.event = {{"text", prompt.text}}, .is_whole = !wanted_.likeliest};
  if (echo.is_whole) return;
  const generate::Tokens& tokens = prompt.prompt.request.prompt;
  TokenWriter writer(session.format().tokenizer(), 0);
  echo.event["tokens"].push_back(writer.next({.token = {tokens.front()}}));
  echo.event["tokens"].front().update({{"logprob", nullptr}, {"top_logprobs", nullptr}});
  ChatSession::Listeners own = listeners();
  own.on_text = [&echo, writer](std::string_view /*text*/, std::span<const generate::TokenScores> scores) mutable {
    for (const generate::TokenScores& one : scores) echo.event["tokens"].push_back(writer.next(one));
  };
  own.on_end = [this, &echo](const ChatSession::Answer& /*answer*/) {
    echo.is_whole = true;
    tell();
  };
  session.start_scoring(tokens, std::move(own));
}

void ChoiceEvents::start_choice(ChatSession& session, size_t index, const WrittenPrompt& prompt,
                                const ChatSession::Style& style) {
  Choice& choice = choices_[index];
  ChatSession::Listeners own = listeners();
  own.on_text = [this, &choice, writer = TokenWriter(session.format().tokenizer(), characters_in(prompt.text))](
                    std::string_view piece, std::span<const generate::TokenScores> scores) mutable {
    if (piece.empty() && scores.empty()) return;
    Json event = {{"text", piece}};
    for (const generate::TokenScores& one : scores) event["tokens"].push_back(writer.next(one));
    choice.unheard.push_back(std::move(event));
    tell();
  };
  own.on_end = [this, &choice](const ChatSession::Answer& answer) {
    choice.end = {{"finish_reason", answer.finish_reason()}, {"completion_tokens", answer.tokens}};
    tell();
  };
  session.start(prompt.prompt, style, std::move(own));
}

void ChoiceEvents::tell() {
  while (!is_over_) {
    const Echo& echo = echoes_[heard_ / wanted_.per_prompt];
    Choice& choice = choices_[heard_];
    if (!echo.is_whole) return;
    if (!std::exchange(choice.has_begun, true) && wanted_.echoes) reader_.hear(echo.event);
    for (Json& event : std::exchange(choice.unheard, {})) reader_.hear(std::move(event));
    if (choice.end.is_null()) return;
    is_over_ = ++heard_ == choices_.size() || reader_.has_left();
    if (!is_over_) choice.end["more"] = true;
    reader_.hear(std::move(choice.end));
  }
}

}  // namespace shardtune::infer
