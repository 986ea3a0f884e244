#include "data/encode/chat_layout.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/log.h"
#include "data/encode/answer_writer.h"
#include "data/schema/messages.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

constexpr std::string_view kToolsFix = "set data.template to one that writes them, or data.tools=text";

std::string_view content_of(const Json& message) {
  const auto content = message.find("content");
  return content != message.end() && content->is_string() ? std::string_view(content->get_ref<const std::string&>())
                                                          : "";
}

// Mistral's templates demand nine letters and digits. A result without an id answers the oldest open call.
void renumber_calls(Json& messages) {
  const auto fits = [](const Json& id) { return id.is_string() && id.get_ref<const std::string&>().size() == 9; };
  std::vector<std::pair<Json, Json>> open;
  for (int64_t count = 0; Json& message : messages) {
    for (size_t i = 0; has_tool_calls(message) && i < message.at("tool_calls").size(); ++i) {
      Json& id = message.at("tool_calls").at(i)["id"];
      id = open.emplace_back(id, fits(id) ? id : Json(fmt::format("call{:05}", ++count % 100'000))).second;
    }
    if (message.at("role") != "tool" || open.empty()) continue;
    auto call = std::ranges::find(open, message["tool_call_id"], &std::pair<Json, Json>::first);
    if (call == open.end()) call = open.begin();
    message["tool_call_id"] = call->second;
    open.erase(call);
  }
}

// `span` of the sample holds the message's content, of which some parts may be marked as not to be trained.
void add_trained(SampleText& sample, text::TextSpan span, const Json& message, bool heeds_marks) {
  if (heeds_marks && message.contains(kUntrainedParts)) {
    const std::string_view content = content_of(message);
    const size_t found =
        std::string_view(sample.text).substr(span.begin, span.end - span.begin).rfind(trimmed(content));
    if (found == std::string_view::npos) {
      throw InputError(
          "the chat template rewrites a message of which only parts are to be trained; set data.template to another, "
          "or "
          "data.message_weights=ignore");
    }
    const size_t lead = std::min(content.find_first_not_of(kWhitespace), content.size());
    const auto place = [&, start = span.begin + found](size_t offset) {
      return start + std::clamp(offset, lead, lead + trimmed(content).size()) - lead;
    };
    for (const Json& part : message.at(kUntrainedParts)) {
      if (place(part[0]) > span.begin && !is_blank(sample.text.substr(span.begin, place(part[0]) - span.begin)))
        sample.trained.push_back({span.begin, place(part[0])});
      span.begin = place(part[1]);
    }
  }
  if (span.begin < span.end) sample.trained.push_back(span);
}

// Those from `first` on that ask to be trained though they are no answers.
void add_trained_prompts(SampleText& sample, size_t prompt_length, const Json& before, size_t first) {
  for (size_t i = before.size(); i-- > first;) {
    if (!before[i].contains(kTrainedPrompt)) continue;
    const std::string_view content = trimmed(content_of(before[i]));
    prompt_length = std::string_view(sample.text).substr(0, prompt_length).rfind(content);
    if (prompt_length == std::string_view::npos) {
      throw InputError("the chat template rewrites message {}, which is to be trained; set data.message_weights=ignore",
                       i + 1);
    }
    add_trained(sample, {prompt_length, prompt_length + content.size()}, before[i], /*heeds_marks=*/true);
  }
}

// The length of the answer in `sample`, if that has it after its prompt.
std::optional<size_t> length_in(std::string_view sample, const WrittenAnswer& answer) {
  if (!sample.starts_with(answer.prompt)) return std::nullopt;
  sample.remove_prefix(answer.prompt.size());
  if (sample.starts_with(answer.text)) return answer.text.size();
  for (const std::string& form : answer.other_forms) {
    if (sample.starts_with(form)) return form.size();
  }
  return std::nullopt;
}

}  // namespace

ChatLayout::ChatLayout(text::ChatTemplate chat_template, const text::Tokenizer& tokenizer)
    : template_(std::move(chat_template)), habits_(TemplateHabits::of(template_, tokenizer)) {
  const auto bos = tokenizer.special_tokens().find("bos_token");
  if (bos != tokenizer.special_tokens().end() && habits_.opening.starts_with(bos->second)) bos_ = bos->second;
}

LaidOutChat ChatLayout::lay_out(Json messages, Json variables, const ChatRules& rules,
                                std::optional<bool> thinking) const {
  fit(messages, variables);
  std::vector<size_t> answers;
  for (size_t i = rules.first_trained; i < messages.size(); ++i) {
    if (is_trained_answer(messages[i], rules.heeds_weights && !rules.trains_prompts)) answers.push_back(i);
  }
  LaidOutChat chat;
  std::vector<SampleText>& samples = chat.samples;
  if (answers.empty() || answers.back() + 1 < messages.size())
    samples.push_back({template_.render(messages, false, variables)});
  if (answers.empty()) return chat;

  // From the last answer back, so that each can join the sample of a later one.
  const AnswerWriter writer(template_, habits_);
  for (size_t k = answers.size(); k-- > 0;) {
    const Json answer = std::move(messages[answers[k]]);
    messages.get_ref<Json::array_t&>().resize(answers[k]);
    const WrittenAnswer written = writer.write(messages, answer, variables, thinking);
    const size_t first_new = k == 0 ? 0 : answers[k - 1] + 1;
    check_nothing_is_lost(messages, first_new, variables, written.prompt);
    const bool is_last = k + 1 == answers.size();
    if (is_last) chat.thinking = written.thinking;

    std::optional<size_t> length;
    size_t host = samples.size();
    while (!length && host > 0) length = length_in(samples[--host].text, written);
    // Where every token is trained, this answer already is, as context.
    if (!length && rules.trains_prompts && !is_last && !written.has_reasoning) continue;
    if (!length) {
      if (is_last) samples.clear();
      host = samples.size();
      samples.push_back({written.prompt + written.text + written.after});
    }
    const size_t end = written.prompt.size() + length.value_or(written.text.size());
    add_trained(samples[host], {start_of_answer(written.prompt), end}, answer, rules.heeds_weights);
    if (rules.heeds_weights)
      add_trained_prompts(samples[host], written.prompt.size(), messages, std::max(first_new, rules.first_trained));
  }
  if (rules.trains_prompts) samples.front().trained = {{0, samples.front().text.size()}};
  std::ranges::reverse(samples);
  return chat;
}

std::string ChatLayout::prompt_after(Json messages, std::optional<bool> thinking) const {
  Json variables = thinking ? Json{{kThinkingVariable, *thinking}} : Json::object();
  fit(messages, variables);
  std::string prompt = AnswerWriter(template_, habits_).prompt_after(messages, variables);
  prompt.resize(start_of_answer(prompt));
  return prompt;
}

std::string ChatLayout::whole_prompt_after(Json messages, Json variables, std::optional<bool> thinking) const {
  if (thinking) variables.emplace(kThinkingVariable, *thinking);
  fit(messages, variables);
  const std::string prompt = AnswerWriter(template_, habits_).prompt_after(messages, variables);
  check_nothing_is_lost(messages, 0, variables, prompt);
  return prompt.substr(0, start_of_answer(prompt));
}

std::optional<SampleText> ChatLayout::as_it_is(std::string_view prompt, std::string_view answer) const {
  const std::string_view header = trimmed(habits_.before_answer);
  const std::string_view bare = trimmed(prompt.substr(0, habits_.marks.ending_of(prompt).begin));
  if (header.find_first_of("<[") == std::string_view::npos || !bare.ends_with(header)) return std::nullopt;
  if (!bare.starts_with('<') && !bare.starts_with('[')) return std::nullopt;
  SampleText sample{prompt.starts_with(bos_) ? std::string(prompt) : bos_ + std::string(prompt)};
  const size_t begin = start_of_answer(sample.text);
  sample.text.append(answer).append(habits_.turn.text);
  sample.trained = {{begin, sample.text.size()}};
  return sample;
}

// Spells the chat as this template reads it.
void ChatLayout::fit(Json& messages, Json& variables) const {
  if (habits_.needs_tools) variables.emplace("tools", Json::array());
  for (Json& message : messages) {
    auto& role = message.at("role").get_ref<std::string&>();
    if (role == "developer" && !has_text(template_.source(), "developer")) role = "system";
    if (role == "ipython" && !has_text(template_.source(), "ipython")) role = "tool";
    if (message.size() == 2 && message.contains("content")) continue;
    for (const char* key : kReasoningKeys) {
      if (!habits_.reasoning_key.empty() && message.contains(key) && !message.contains(habits_.reasoning_key))
        message.emplace(habits_.reasoning_key, Json(message.at(key)));
    }
    if (!has_tool_calls(message)) continue;
    if (!habits_.writes_tool_calls)
      throw InputError("the chat template {} has no place for tool calls; {}", template_.origin(), kToolsFix);
    if (message.at("tool_calls").size() > 1 && !habits_.writes_parallel_calls)
      throw InputError("the chat template {} writes only one call of an answer; {}", template_.origin(), kToolsFix);
    if (content_of(message).empty()) message["content"] = habits_.wants_null_content ? text::explicit_none() : Json("");
    for (Json& call : message.at("tool_calls")) {
      Json& arguments = call.at("function").at("arguments");
      if (habits_.wants_text_arguments) arguments = spaced_json(arguments);
    }
  }
  if (habits_.wants_short_ids) renumber_calls(messages);
}

void ChatLayout::check_nothing_is_lost(const Json& before, size_t first, const Json& variables,
                                       std::string_view prompt) const {
  const AnswerWriter writer(template_, habits_);
  for (size_t i = first; i < before.size(); ++i) {
    if (is_answer(before[i]) || has_text(prompt, trimmed(content_of(before[i])))) continue;
    // It may only have been escaped or rewritten.
    Json marked = before;
    marked[i]["content"] = kStandIn;
    if (has_text(writer.prompt_after(marked, variables), kStandIn)) continue;
    throw InputError(
        "the chat template {} leaves out message {}, of the role {}; set data.template to one that writes it{}",
        template_.origin(), i + 1, before[i].at("role").get<std::string>(),
        is_system(before[i]) ? ", or for a column of system texts data.system=none" : "");
  }
  for (const char* name : {"tools", "documents"}) {
    if (first > 0 || before.empty() || !variables.contains(name) || variables.at(name).empty()) continue;
    Json others = variables;
    others.erase(name);
    if (habits_.needs_tools) others.emplace("tools", Json::array());
    if (Json chat = before; writer.prompt_after(chat, variables) != writer.prompt_after(chat, others)) continue;
    // Its model is never shown them, and so is trained as it will be used.
    if (name == std::string_view("tools") && habits_.writes_tool_calls) {
      static std::once_flag warned;
      std::call_once(warned,
                     [] { log::warn("the chat template writes calls but shows no tools; data.tools=text would"); });
      continue;
    }
    throw InputError("the chat template {} leaves out the row's {}; {}", template_.origin(), name,
                     name == std::string_view("tools") ? kToolsFix : "set data.template to one that writes them");
  }
}

// The space of "Assistant: " goes into the answer's first token, so the model has to write it.
size_t ChatLayout::start_of_answer(std::string_view prompt) const {
  return prompt.size() - (habits_.space_joins_word && prompt.ends_with(' ') ? 1 : 0);
}

}  // namespace shardtune::data
