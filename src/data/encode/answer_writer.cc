#include "data/encode/answer_writer.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "data/schema/messages.h"
#include "data/text_tools.h"

namespace shardtune::data {

using State = ThoughtMarks::State;

std::string AnswerWriter::prompt_after(Json& before, const Json& variables) const {
  return habits_.prompts && !before.empty() ? template_.render(before, true, variables)
                                            : before_stand_in(before, variables);
}

WrittenAnswer AnswerWriter::write(Json& before, const Json& answer, Json variables,
                                  std::optional<bool> thinking) const {
  const ThoughtMarks& marks = habits_.marks;
  const ReasonedText parts = split_reasoning(answer, habits_.knows_thoughts);
  WrittenAnswer written{.has_reasoning = !parts.reasoning.empty()};
  if (thinking == written.has_reasoning) variables.emplace(kThinkingVariable, written.has_reasoning);
  written.prompt = prompt_after(before, variables);
  if (written.has_reasoning && marks.ending_of(written.prompt).state == State::kClosed) {
    if (variables.emplace(kThinkingVariable, true).second) written.prompt = prompt_after(before, variables);
    if (marks.ending_of(written.prompt).state == State::kClosed) {
      throw InputError(
          "message {} has reasoning, but the chat turns the template's thinking off; remove the one, or {} from the "
          "row",
          before.size() + 1, kThinkingVariable);
    }
  }
  if (const Json value = variables.value(kThinkingVariable, Json()); value.is_boolean())
    written.thinking = value.get<bool>();

  const auto [state, header_length] = marks.ending_of(written.prompt);
  const std::string_view header = std::string_view(written.prompt).substr(0, header_length);
  const std::string_view thought = std::string_view(written.prompt).substr(header_length);
  if (!has_tool_calls(answer) || habits_.writes_text_beside_calls || is_blank(parts.content)) {
    const Body body = body_of(before, answer, variables, header);
    const std::string_view own = std::string_view(body.text).substr(std::min(thought.size(), body.text.size()));
    const bool may_lose = written.has_reasoning || has_text(parts.content, marks.close);
    const bool is_whole = !may_lose || (has_text(own, parts.reasoning) && has_text(own, trimmed(parts.content)));
    const bool repeats_mark = state != State::kNone && trimmed(own).starts_with(marks.open);
    if (body.text.starts_with(thought) && is_whole && !repeats_mark) {
      written.text = own;
      written.after = body.after;
      if (state != State::kNone || written.has_reasoning) return written;
      written.other_forms.emplace_back(marks.after_empty_thought(own));
      if (!has_tool_calls(answer)) written.other_forms.push_back(std::string(parts.content) + habits_.turn.text);
      return written;
    }
    // Some templates close reasoning that only their generation prompt opens.
    if (state == State::kOpen && !may_lose && body.text.starts_with(marks.close)) {
      written.text = body.text;
      return written;
    }
  }

  if (written.has_reasoning)
    written.text = fmt::format("{}{}\n", state == State::kOpen ? "" : marks.open + "\n", parts.reasoning);
  if (written.has_reasoning || state == State::kOpen) written.text += marks.close + marks.gap;
  written.text += bare_text(before, answer, parts.content, variables, header);
  if (!has_tool_calls(answer) && habits_.turn.is_written) written.after = habits_.turn.after;
  return written;
}

std::string AnswerWriter::render_with(Json& before, const Json& answer, const Json& variables) const {
  before.push_back(answer);
  std::string text = template_.render(before, false, variables);
  before.erase(before.size() - 1);
  return text;
}

std::string AnswerWriter::before_stand_in(Json& before, const Json& variables) const {
  std::string text = render_with(before, make_message("assistant", kStandIn), variables);
  const size_t at = text.rfind(kStandIn);
  if (at == std::string::npos) refuse(before.size());
  text.resize(at);
  return text;
}

AnswerWriter::Body AnswerWriter::body_of(Json& before, const Json& answer, const Json& variables,
                                         std::string_view header) const {
  std::string text = render_with(before, answer, variables);
  size_t begin = header.size();
  if (!text.starts_with(header)) {
    // The template writes the earlier messages in another way once they are answered.
    std::string other = before_stand_in(before, variables);
    begin = other.ends_with(habits_.answer_lead) ? other.size() - habits_.answer_lead.size()
                                                 : habits_.marks.ending_of(other).begin;
    if (!text.starts_with(std::string_view(other).substr(0, begin))) return body_of_first(before, answer, variables);
  }
  text.erase(0, begin);

  const TemplateHabits::Ending& ending = has_tool_calls(answer) ? habits_.call : habits_.turn;
  size_t end = text.ends_with(ending.after) ? text.size() - ending.after.size() : text.size();
  if (!ending.is_written) return {text.substr(0, end) + ending.text, ""};
  // A row's variables may make the template end it with another marker.
  if (!std::string_view(text).substr(0, end).ends_with(ending.text)) end = text.find_last_not_of(kWhitespace) + 1;
  return {text.substr(0, end), text.substr(end)};
}

// Some templates write a call with its header only the first time.
AnswerWriter::Body AnswerWriter::body_of_first(const Json& before, const Json& answer, const Json& variables) const {
  const auto first_answer = std::ranges::find_if(before, is_answer);
  if (first_answer == before.end() || first_answer == before.begin()) refuse(before.size());
  Json opening = Json::array_t(before.begin(), first_answer);
  const std::string prompt = prompt_after(opening, variables);
  return body_of(opening, answer, variables, std::string_view(prompt).substr(0, habits_.marks.ending_of(prompt).begin));
}

// The content goes in after rendering, so that the template can drop none of it.
std::string AnswerWriter::bare_text(Json& before, const Json& answer, std::string_view content, const Json& variables,
                                    std::string_view header) const {
  Json bare = answer;
  for (const char* key : kReasoningKeys) bare.erase(key);
  const bool has_place = !is_blank(content) && (!has_tool_calls(answer) || habits_.writes_text_beside_calls);
  bare["content"] = has_place                                              ? Json(kStandIn)
                    : has_tool_calls(answer) && habits_.wants_null_content ? text::explicit_none()
                                                                           : Json("");
  const std::string body = body_of(before, bare, variables, header).text;
  std::string text(habits_.marks.after_empty_thought(body));
  if (!has_place) return is_blank(content) ? text : fmt::format("{}\n{}", trimmed(content), trimmed(text));
  const size_t at = text.find(kStandIn);
  if (at == std::string::npos) refuse(before.size());
  return text.replace(at, kStandIn.size(), trimmed(content));
}

void AnswerWriter::refuse(size_t index) const {
  throw InputError(
      "the answer in message {} cannot be located in what the chat template {} writes, so it is unclear what to train; "
      "set data.template to another .jinja file, or give the samples as input_ids and labels",
      index + 1, template_.origin());
}

}  // namespace shardtune::data
