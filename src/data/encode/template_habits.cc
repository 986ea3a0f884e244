#include "data/encode/template_habits.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "data/schema/messages.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

constexpr std::string_view kQuestion = "91827364550172839401";
constexpr std::string_view kArgument = "55012948372610495837";
constexpr std::string_view kResult = "20394857610293847561";
constexpr std::string_view kThought = "64738291056473829105";
constexpr size_t kNowhere = std::string_view::npos;

size_t common_prefix(std::string_view a, std::string_view b) { return std::ranges::mismatch(a, b).in1 - a.begin(); }

// Empty if `mark` is not there.
std::string after(const std::string& text, std::string_view mark) {
  const size_t at = text.find(mark);
  return at == kNowhere ? "" : text.substr(at + mark.size());
}

// Where the first marker in `text` ends, or 0. A tokenizer that was not made for the template does not know its
// markers, which then have to be told by their brackets.
size_t end_of_first_marker(std::string_view text, const text::Tokenizer& tokenizer) {
  const std::string_view rest = trimmed(text);
  size_t end = kNowhere;
  if (rest.starts_with('<')) end = text.find('>');
  if (rest.starts_with('[')) end = text.find_first_of("[]", text.find('[') + 1);
  for (const text::TokenId id : tokenizer.encode(text)) {
    if (!tokenizer.is_special(id)) continue;
    const std::string token = tokenizer.token_text(id).value_or("");
    if (const size_t at = text.find(token); at != kNowhere && at <= end) return at + token.size();
  }
  return end == kNowhere ? 0 : end + 1;
}

class Prober {
 public:
  Prober(const text::ChatTemplate& chat_template, const text::Tokenizer& tokenizer)
      : template_(chat_template), tokenizer_(tokenizer) {}

  TemplateHabits learn() {
    const std::vector<text::TokenId> open = tokenizer_.encode("a ");
    habits_.space_joins_word = std::ranges::mismatch(open, tokenizer_.encode("a the")).in1 != open.end();
    find_question();
    learn_ending();
    learn_calls();
    learn_reasoning();
    learn_prompt();
    return std::move(habits_);
  }

 private:
  void find_question() {
    const Json user = make_message("user", kQuestion);
    for (const Json& variables : {Json::object(), Json{{"tools", Json::array()}}}) {
      for (const Json& question : {Json::array({user}), Json::array({make_message("system", "Rules"), user})}) {
        question_ = question;
        variables_ = variables;
        habits_.needs_tools = !variables.empty();
        if (!render({}, variables_, /*prompts=*/true).empty()) return;
      }
    }
    template_.render(Json::array({user}), true);  // If it raises, its own words explain best.
  }

  void learn_ending() {
    const Json answer = make_message("assistant", kStandIn);
    const std::string answered = render({answer}, variables_);
    const std::string tail = after(answered, kStandIn);
    if (!has_text(answered, kStandIn) || has_text(tail, kStandIn) || has_text(tail, kQuestion)) {
      template_.render(chat_with({answer}), false, variables_);
      throw InputError(
          "answers cannot be located in what the chat template {} writes, as it does not write an assistant's content "
          "once, after the question; set data.template to another .jinja file or to none",
          template_.origin());
    }
    // The end of turn is what follows an answer whether or not the chat goes on. Looking there first keeps a final EOS
    // and the next role header from being taken for it.
    const std::string earlier_tail = after(render({answer, make_message("user", "Thanks")}, variables_), kStandIn);
    size_t length = end_of_first_marker(tail.substr(0, common_prefix(tail, earlier_tail)), tokenizer_);
    if (length == 0) length = end_of_first_marker(tail, tokenizer_);
    if (length == 0) length = tail.find_last_not_of(kWhitespace) + 1;
    habits_.turn = {tail.substr(0, length), length > 0, tail.substr(length)};
    if (length > 0) return;
    habits_.turn.text = earlier_tail.substr(0, end_of_first_marker(earlier_tail, tokenizer_));
    if (habits_.turn.text.empty())
      habits_.turn.text = tokenizer_.token_text(tokenizer_.eos_id().value_or(-1)).value_or("");
  }

  void learn_calls() {
    for (const int form : {0, 1, 2, 3}) {
      habits_.wants_text_arguments = form % 2 == 1;
      habits_.wants_null_content = form >= 2;
      const std::string text = render({call(), result()}, tools());
      // A template that expects text prints an object in Python's notation.
      habits_.writes_tool_calls =
          has_text(text, kArgument) && has_text(text, kResult) && !has_text(text, fmt::format("'{}'", kArgument));
      if (habits_.writes_tool_calls) break;
    }
    if (!habits_.writes_tool_calls) return;
    Json other = call();
    other["tool_calls"][0]["id"] = "call_1";
    habits_.wants_short_ids = render({other}, tools()).empty();
    other = call();
    other["tool_calls"].push_back(Json(other["tool_calls"][0]));
    habits_.writes_parallel_calls = has_text(after(render({other}, tools()), kArgument), kArgument);
    learn_call_ending();
    other = call();
    other["content"] = kStandIn;
    const std::string both = render({other}, tools());
    const auto [first, last] = std::minmax({both.find(kStandIn), both.find(kArgument)});
    habits_.writes_text_beside_calls =
        last != kNowhere && !has_text(both.substr(first, last - first), trimmed(habits_.call.text));
  }

  void learn_call_ending() {
    const std::string tail = after(render({call()}, tools()), kArgument);
    const std::string usual(trimmed(habits_.turn.text));
    if (has_text(tail, usual)) {
      habits_.call = {usual, true, after(tail, usual)};
      return;
    }
    // A result may open with a role's marker, which the model then has to write.
    const std::string longer = after(render({call(), result()}, tools()), kArgument);
    const std::string next = longer.substr(common_prefix(tail, longer));
    if (!habits_.turn.is_written && next.starts_with('<')) {
      habits_.call = {next.substr(0, end_of_first_marker(next, tokenizer_)), false, ""};
      return;
    }
    const size_t end = tail.find_last_not_of(kWhitespace) + 1;
    const size_t begin = tail.rfind('<');
    habits_.call = begin != kNowhere && tail[end - 1] == '>'
                       ? TemplateHabits::Ending{tail.substr(begin, end - begin), true, tail.substr(end)}
                       : TemplateHabits::Ending{habits_.turn.text, false, tail.substr(end)};
  }

  void learn_reasoning() {
    habits_.knows_thoughts = has_text(template_.source(), habits_.marks.close);
    for (const char* key : kReasoningKeys) {
      Json answer = make_message("assistant", kStandIn);
      answer[key] = kThought;
      Json calling = call();
      calling[key] = kThought;
      const std::string called = render({calling}, tools());
      const bool is_written = has_text(render({answer}, variables_), kThought);
      if (!is_written && !has_text(called, kThought)) continue;
      habits_.reasoning_key = key;
      if (!is_written && !habits_.knows_thoughts) learn_marks(called, render({call()}, tools()));
      return;
    }
  }

  // Of a template that writes reasoning only before calls.
  void learn_marks(const std::string& with, const std::string& without) {
    const size_t thought = with.find(kThought);
    const size_t begin = with.rfind('<', thought);
    if (begin == kNowhere || with.size() < without.size()) return;
    const std::string block = with.substr(begin, with.size() - without.size());
    const std::string close(trimmed(after(block, kThought)));
    if (!close.empty()) habits_.marks = {std::string(trimmed(with.substr(begin, thought - begin))), close, ""};
  }

  void learn_prompt() {
    const std::string prompt = render({}, variables_, /*prompts=*/true);
    const std::string answered = render({make_message("assistant", kStandIn)}, variables_);
    const std::string asked = after(prompt, kQuestion);
    const std::string between = after(answered.substr(0, answered.find(kStandIn)), kQuestion);
    // One that ignores add_generation_prompt may still end a question with all that an answer follows.
    habits_.prompts = prompt != render({}, variables_) || trimmed(asked) == trimmed(between);
    const std::string& header = habits_.prompts ? asked : between;
    habits_.before_answer = header.substr(0, habits_.marks.ending_of(header).begin);
    if (between.starts_with(habits_.before_answer)) habits_.answer_lead = between.substr(habits_.before_answer.size());
    habits_.opening = prompt.substr(0, prompt.find(kQuestion));
  }

  Json call() const {
    const Json arguments = {{"what", kArgument}};
    const Json function = {{"name", "find"},
                           {"arguments", habits_.wants_text_arguments ? Json(arguments.dump()) : arguments}};
    return {{"role", "assistant"},
            {"content", habits_.wants_null_content ? text::explicit_none() : Json("")},
            {"tool_calls", Json::array({{{"id", "call00001"}, {"type", "function"}, {"function", function}}})}};
  }

  static Json result() { return {{"role", "tool"}, {"content", kResult}, {"tool_call_id", "call00001"}}; }

  static Json tools() {
    return Json::parse(R"({"tools": [{"type": "function", "function": {"name": "find", "description": "Finds",
      "parameters": {"type": "object", "properties": {"what": {"type": "string", "description": "What"}}}}}]})");
  }

  Json chat_with(std::initializer_list<Json> messages) const {
    Json chat = question_;
    for (const Json& message : messages) chat.push_back(message);
    return chat;
  }

  // The question and then `messages`. Empty if the template refuses them.
  std::string render(std::initializer_list<Json> messages, const Json& variables, bool prompts = false) const {
    try {
      return template_.render(chat_with(messages), prompts, variables);
    } catch (const InputError&) {
      return "";
    }
  }

  const text::ChatTemplate& template_;
  const text::Tokenizer& tokenizer_;
  TemplateHabits habits_;
  Json question_;
  Json variables_;
};

}  // namespace

TemplateHabits TemplateHabits::of(const text::ChatTemplate& chat_template, const text::Tokenizer& tokenizer) {
  return Prober(chat_template, tokenizer).learn();
}

}  // namespace shardtune::data
