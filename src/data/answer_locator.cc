#include "data/answer_locator.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "data/messages.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

// Stand for a message's content. Digits pass unchanged through whatever a template does to text.
constexpr std::string_view kMarker = "73059182640591738246";
constexpr std::string_view kQuestion = "91827364550172839401";

size_t common_prefix(std::string_view a, std::string_view b) { return std::ranges::mismatch(a, b).in1 - a.begin(); }

Json first_messages(const Json& messages, size_t count) {
  return Json::array_t(messages.begin(), messages.begin() + static_cast<ptrdiff_t>(count));
}

Json with_message(Json messages, size_t index, Json message) {
  messages[index] = std::move(message);
  return messages;
}

// Where the first marker in `text` ends, or 0. A tokenizer that was not made for the template does not know its
// markers, which then have to be told by their brackets.
size_t end_of_first_marker(std::string_view text, const text::Tokenizer& tokenizer) {
  for (const text::TokenId id : tokenizer.encode(text)) {
    if (!tokenizer.is_special(id)) continue;
    const std::string token = tokenizer.token_text(id).value_or("");
    if (const size_t at = text.find(token); at != std::string_view::npos) return at + token.size();
  }
  const std::string_view rest = trimmed(text);
  if (!rest.starts_with('<') && !rest.starts_with('[')) return 0;
  const size_t close = text.find(rest.front() == '<' ? '>' : ']');
  return close == std::string_view::npos ? 0 : close + 1;
}

bool space_joins_word(const text::Tokenizer& tokenizer) {
  const std::vector<text::TokenId> open = tokenizer.encode("a ");
  return std::ranges::mismatch(open, tokenizer.encode("a the")).in1 != open.end();
}

}  // namespace

struct AnswerLocator::Turn {
  const Json& messages;
  const Json& variables;
  std::string_view rendered;
  size_t index;

  Json with_stand_in() const { return with_message(messages, index, make_message("assistant", kMarker)); }
};

AnswerLocator::AnswerLocator(text::ChatTemplate chat_template, const text::Tokenizer& tokenizer)
    : template_(std::move(chat_template)), space_joins_word_(space_joins_word(tokenizer)) {
  const Json user = make_message("user", kQuestion);
  const bool needs_system = !try_render(Json::array({user}), true, Json::object());
  learn(needs_system ? Json::array({make_message("system", "Rules"), user}) : Json::array({user}), tokenizer);
}

void AnswerLocator::learn(const Json& question, const text::Tokenizer& tokenizer) {
  const Json none = Json::object();
  const std::string prompt = template_.render(question, true);
  Json chat = with_message(question, question.size(), make_message("assistant", kMarker));
  const std::optional<Halves> answered = render_around_marker(chat, false, none);
  if (!answered || answered->after.find(kQuestion) != std::string::npos) {
    template_.render(chat, false);  // If it raises, its own words explain best.
    throw InputError(
        "answers cannot be located in what the chat template {} writes, as it does not write an assistant's content "
        "once, after the question; set data.template to another .jinja file or to none",
        template_.origin());
  }

  generation_prompt_ = prompt.substr(common_prefix(prompt, try_render(question, false, none).value_or("")));
  if (generation_prompt_.empty() && answered->before.starts_with(prompt)) {
    unprompted_header_ = answered->before.substr(prompt.size());
  }

  // The end of turn is what follows an answer whether or not the chat goes on. Looking there first keeps a final EOS
  // and the next role header from being taken for it.
  chat.push_back(make_message("user", "Thanks"));
  const std::string& last_tail = answered->after;
  const std::string earlier_tail = render_around_marker(chat, false, none).value_or(*answered).after;
  const std::string shared = last_tail.substr(0, common_prefix(last_tail, earlier_tail));
  size_t length = end_of_first_marker(shared, tokenizer);
  if (length == 0) length = end_of_first_marker(last_tail, tokenizer);
  if (length == 0) length = is_blank(last_tail) ? last_tail.size() : last_tail.find_last_not_of(kWhitespace) + 1;
  end_of_turn_ = last_tail.substr(0, length);
  after_last_turn_ = last_tail.substr(length);
  end_of_earlier_turn_ =
      shared.starts_with(end_of_turn_) ? end_of_turn_ : shared.substr(0, shared.find_first_not_of(kWhitespace));
}

text::TextSpan AnswerLocator::locate(const Json& messages, const Json& variables, std::string_view rendered,
                                     size_t index) const {
  const Turn turn{messages, variables, rendered, index};
  const std::optional<size_t> begin = find_begin(turn);
  const std::optional<size_t> end = begin ? find_end(turn, *begin) : std::nullopt;
  if (!begin || !end || *end < *begin) {
    throw InputError(
        "the answer in message {} cannot be located in what the chat template {} writes, so it is unclear what to "
        "train; set data.template to another .jinja file, or give the samples as input_ids and labels",
        index + 1, template_.origin());
  }
  // The space of "Assistant: " goes into the answer's first token, so the model has to write it.
  const bool takes_space = space_joins_word_ && rendered.substr(0, *begin).ends_with(' ');
  return {*begin - (takes_space ? 1 : 0), *end};
}

std::string AnswerLocator::text_before_answer(const Json& messages) const {
  Json chat = messages;
  chat.push_back(make_message("assistant", "Answer"));
  const std::string rendered = template_.render(chat, false);
  return rendered.substr(0, locate(chat, Json::object(), rendered, messages.size()).begin);
}

std::optional<size_t> AnswerLocator::find_begin(const Turn& turn) const {
  if (turn.index > 0) {
    if (const std::optional<size_t> begin = begin_after_prompt(turn)) return begin;
    if (const std::optional<size_t> begin = begin_after_previous_message(turn)) return begin;
  }
  return begin_of_stand_in(turn);
}

// The usual case: the chat so far, with its generation prompt, is how the whole chat starts.
std::optional<size_t> AnswerLocator::begin_after_prompt(const Turn& turn) const {
  const auto prompt = try_render(first_messages(turn.messages, turn.index), true, turn.variables);
  return prompt ? skip_prompt(turn.rendered, 0, *prompt) : std::nullopt;
}

// Some templates rewrite the past: they drop old reasoning, or move the tools to the latest user turn. The text from
// the previous message's content onwards is not affected by that, and can be measured from the chat's end.
std::optional<size_t> AnswerLocator::begin_after_previous_message(const Turn& turn) const {
  Json marked = turn.messages;
  marked[turn.index - 1]["content"] = kMarker;
  const auto whole = render_around_marker(marked, false, turn.variables);
  const auto prompt = render_around_marker(first_messages(marked, turn.index), true, turn.variables);
  if (!whole || !prompt || !turn.rendered.ends_with(whole->after)) return std::nullopt;
  return skip_prompt(turn.rendered, turn.rendered.size() - whole->after.size(), prompt->after);
}

// For a chat that opens with an answer, and for generation prompts that hold more than a finished turn does.
std::optional<size_t> AnswerLocator::begin_of_stand_in(const Turn& turn) const {
  const auto variant = render_around_marker(turn.with_stand_in(), false, turn.variables);
  if (!variant || !turn.rendered.starts_with(variant->before)) return std::nullopt;
  return variant->before.size();
}

// Where `prompt` ends, if `rendered` has it at `position` and it does open an answer.
std::optional<size_t> AnswerLocator::skip_prompt(std::string_view rendered, size_t position,
                                                 std::string_view prompt) const {
  if (!prompt.ends_with(generation_prompt_) || !rendered.substr(position).starts_with(prompt)) return std::nullopt;
  position += prompt.size();
  if (!rendered.substr(position).starts_with(unprompted_header_)) return std::nullopt;
  return position + unprompted_header_.size();
}

std::optional<size_t> AnswerLocator::find_end(const Turn& turn, size_t begin) const {
  if (turn.index + 1 == turn.messages.size()) {
    if (!turn.rendered.ends_with(after_last_turn_)) return std::nullopt;
    return turn.rendered.size() - after_last_turn_.size();
  }
  if (const std::optional<size_t> end = end_of_stand_in(turn)) return end;
  return end_as_last_turn(turn, begin);
}

// The later messages are written the same after any answer.
std::optional<size_t> AnswerLocator::end_of_stand_in(const Turn& turn) const {
  const auto variant = render_around_marker(turn.with_stand_in(), false, turn.variables);
  if (!variant) return std::nullopt;
  const std::string_view tail = variant->after;
  const std::string& closing = tail.starts_with(end_of_turn_) ? end_of_turn_ : end_of_earlier_turn_;
  if (!tail.starts_with(closing) || !turn.rendered.ends_with(tail.substr(closing.size()))) return std::nullopt;
  return turn.rendered.size() - (tail.size() - closing.size());
}

// For templates that refuse a plain answer in place of a tool call: the turn as it is written when the chat ends there.
std::optional<size_t> AnswerLocator::end_as_last_turn(const Turn& turn, size_t begin) const {
  const Json messages = first_messages(turn.messages, turn.index + 1);
  const auto rendered = try_render(messages, false, turn.variables);
  if (!rendered || !rendered->ends_with(after_last_turn_)) return std::nullopt;
  const std::string_view closed(rendered->data(), rendered->size() - after_last_turn_.size());
  const std::optional<size_t> start = find_begin({messages, turn.variables, *rendered, turn.index});
  if (!start || *start > closed.size()) return std::nullopt;
  const std::string_view answer = closed.substr(*start);
  if (!turn.rendered.substr(begin).starts_with(answer)) return std::nullopt;
  return begin + answer.size();
}

std::optional<std::string> AnswerLocator::try_render(const Json& messages, bool add_prompt,
                                                     const Json& variables) const {
  try {
    return template_.render(messages, add_prompt, variables);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

std::optional<AnswerLocator::Halves> AnswerLocator::render_around_marker(const Json& messages, bool add_prompt,
                                                                         const Json& variables) const {
  const std::optional<std::string> rendered = try_render(messages, add_prompt, variables);
  if (!rendered) return std::nullopt;
  const size_t at = rendered->find(kMarker);
  if (at == std::string::npos || rendered->find(kMarker, at + 1) != std::string::npos) return std::nullopt;
  return Halves{rendered->substr(0, at), rendered->substr(at + kMarker.size())};
}

}  // namespace shardtune::data
