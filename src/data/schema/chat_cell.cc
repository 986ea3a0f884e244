#include "data/schema/chat_cell.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/untrusted_json.h"
#include "data/read/cells.h"
#include "data/read/json_row.h"
#include "data/schema/conventions.h"
#include "data/schema/labels.h"
#include "data/schema/media.h"
#include "data/schema/message_marks.h"
#include "data/schema/messages.h"
#include "data/schema/reasoning.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

constexpr std::string_view kCall = "function_call";

// Many templates write an unknown role as it is, or drop its message, so a misspelt one would go unnoticed.
constexpr auto kRoles = std::to_array<std::pair<std::string_view, std::string_view>>({{"user", "user"},
                                                                                      {"assistant", "assistant"},
                                                                                      {"system", "system"},
                                                                                      {"tool", "tool"},
                                                                                      {"developer", "developer"},
                                                                                      {"ipython", "ipython"},
                                                                                      {"human", "user"},
                                                                                      {"gpt", "assistant"},
                                                                                      {"chatgpt", "assistant"},
                                                                                      {"bing", "assistant"},
                                                                                      {"bard", "assistant"},
                                                                                      {"model", "assistant"},
                                                                                      {kCall, kCall},
                                                                                      {"function-call", kCall},
                                                                                      {"tool_call", kCall},
                                                                                      {"observation", "tool"},
                                                                                      {"function", "tool"},
                                                                                      {"function_response", "tool"},
                                                                                      {"function-response", "tool"},
                                                                                      {"tool_response", "tool"}});

std::string_view role_of(const Json& message, size_t number, const DataOptions& options) {
  if (!message.is_object() || !message.contains("role"))
    throw InputError(R"(message {} has no role; write each message as {{"role": "user", "content": "..."}})", number);
  const Json& role = message.at("role");
  const std::string given = role.is_string() ? role.get<std::string>() : role.dump();
  const std::string name =
      given == "user" || given == "assistant" ? renamed(given, options) : class_key(stripped(renamed(given, options)));
  const auto* const known = std::ranges::find(kRoles, name, [](const auto& pair) { return pair.first; });
  if (known != kRoles.end()) return known->second;
  throw InputError(
      "message {} has the role {}; use one of system, user, assistant, tool, developer, ipython, or say what it is "
      "with "
      "data.rename",
      number, excerpt(given));
}

// In the two keys' usual spelling. The others keep their order.
void name_keys(Json& message, size_t number, const DataOptions& options) {
  if (!message.is_object()) return;
  const bool has_usual_keys = message.contains("role") && message.contains("content");
  if (has_usual_keys && options.rename.empty()) return;
  Json named = Json::object();
  for (const auto& item : message.items()) {
    const std::string key = renamed(item.key(), options);
    const std::string plain = column_key(key);
    named[plain == "role" || plain == "content" || plain == "from" || plain == "value" ? plain : key] =
        std::move(item.value());
  }
  if (named.contains("from") && named.value("role", Json()).is_null()) {
    if (!named.contains("value") && !named.contains("content") && !has_tool_calls(named))
      throw InputError(R"(message {} has no "value"; add it)", number);
    named["role"] = Json(named.at("from"));
    if (named.contains("value")) named["content"] = Json(std::move(named.at("value")));
    named.erase("from");
    named.erase("value");
  }
  message = std::move(named);
}

Json parsed_if_text(Json value) {
  if (!value.is_string()) return value;
  const auto& text = value.get_ref<const std::string&>();
  return is_blank(text) ? Json() : parse_json_value(text);
}

// As {"type": "function", "function": {"name": ..., "arguments": {...}}}, with whatever else it has.
Json call_of(Json call, size_t number) {
  const auto refuse = [&] {
    return InputError(R"(message {} is a function_call, but not {{"name": "...", "arguments": {{...}}}}; correct it)",
                      number);
  };
  if (!call.is_object()) throw refuse();
  if (!call.contains("function")) {
    Json id = call.value("id", Json());
    call.erase("id");
    call = {{"type", "function"}, {"function", std::move(call)}};
    if (!id.is_null()) call["id"] = std::move(id);
  }
  Json& function = call.at("function");
  if (!function.is_object() || !function.contains("name")) throw refuse();
  if (!function.contains("arguments") && function.contains("parameters")) {
    function["arguments"] = Json(function.at("parameters"));
    function.erase("parameters");
  }
  try {
    Json arguments = parsed_if_text(function.value("arguments", Json()));
    function["arguments"] = arguments.is_null() ? Json::object() : std::move(arguments);
  } catch (const InputError&) {
    throw InputError("the arguments of a tool call in message {} are text that is not JSON; correct them", number);
  }
  return call;
}

Json calls_of(Json value, size_t number) {
  try {
    value = parsed_if_text(std::move(value));
  } catch (const InputError&) {
    value = false;  // Which is no call either.
  }
  if (!value.is_array()) value = value.is_null() ? Json::array() : Json::array({std::move(value)});
  for (Json& call : value) call = call_of(parsed_if_text(std::move(call)), number);
  return value;
}

bool is_message(const Json& value) { return value.is_object() && (value.contains("role") || value.contains("from")); }

// A text of extracted data may have a "role" or a "from" too.
bool is_evident_message(Json item, const DataOptions& options) {
  try {
    name_keys(item, 1, options);
    role_of(item, 1, options);
    return item.contains("content") || item.contains("tool_calls");
  } catch (const InputError&) {
    return false;
  }
}

}  // namespace

Json ChatReader::read(Json turns) {
  Json messages = Json::array();
  for (size_t number = 1; Json& turn : turns) {
    // ms-swift's ShareGPT has an exchange in each item.
    if (!is_message(turn) && turn.contains("human") && turn.contains("assistant")) {
      add({{"role", "user"}, {"content", std::move(turn.at("human"))}}, number, messages);
      turn = {{"role", "assistant"}, {"content", std::move(turn.at("assistant"))}};
    }
    add(std::move(turn), number++, messages);
  }
  return messages;
}

Json ChatReader::messages_in(const Json& row, const std::string& column) {
  const Json& cell = required_cell(row, column);
  Json turns = cell.is_structured() ? cell : Json();
  if (cell.is_string()) {
    const std::string_view text = trimmed(cell.get_ref<const std::string&>());
    if (!text.starts_with('[') || !text.ends_with(']')) return nullptr;
    refuse_python_messages(text, column);
    if (check_json(text, std::ssize(text)) != JsonCheck::kSound) return nullptr;
    turns = parse_json_cell(text);
    if (turns.empty() || !is_evident_message(turns.front(), options_)) return nullptr;
  }
  if (turns.is_object()) turns = Json::array({std::move(turns)});
  if (turns.is_null() || (!turns.empty() && !turns.front().is_object())) return nullptr;
  try {
    return read(std::move(turns));
  } catch (const InputError& error) {
    throw InputError("in {}, {}", excerpt(column), error.what());
  }
}

void ChatReader::add(Json message, size_t number, Json& messages) {
  name_keys(message, number, options_);
  // A prompt may be a bare list of parts.
  if (!is_message(message)) refuse_media_in_message(message, number, /*is_tool_result=*/false);
  const std::string_view role = role_of(message, number, options_);
  if (role == kCall) return add_call(std::move(message), number, messages);
  const bool is_result = role == "tool" || role == "ipython";
  refuse_media_in_message(message, number, is_result);
  message["role"] = role;
  if (message.size() > 2 || !message.contains("content")) settle_calls(message, number);
  if (is_result && (has_calls_as_text_ || options_.tools_as_text)) {
    message["role"] = "user";
    if (Json& content = message["content"]; content.is_structured()) content = content.dump();
  } else if (is_result && answered_calls_ < calls_) {
    message.emplace("tool_call_id", fmt::format("call{:05}", ++answered_calls_));
  }
  settle_content(message, number, !options_.ignores_weights && options_.train_on != TrainOn::kAll);
  messages.push_back(std::move(message));
}

// A turn whose text is the call. Those that follow each other, or an answer, are one message, unless that
// would lose their reasoning or their weight.
void ChatReader::add_call(Json message, size_t number, Json& messages) {
  message["role"] = "assistant";
  Json& content = message["content"];
  if (!as_calls_) {
    has_calls_as_text_ = true;
    if (content.is_structured()) content = content.dump();
    return add(std::move(message), number, messages);
  }
  const ReasonedText parts = split_reasoning(message, /*may_lack_opening=*/false);
  Json calls = calls_of(content.is_string() ? Json(parts.content) : content, number);
  for (Json& call : calls) {
    call.erase("id");
    Json numbered = {{"id", fmt::format("call{:05}", ++calls_)}};
    numbered.update(call);
    call = std::move(numbered);
  }
  if (!parts.reasoning.empty()) message["reasoning_content"] = Json(parts.reasoning);
  message["content"] = "";
  message["tool_calls"] = std::move(calls);
  add(std::move(message), number, messages);
  if (messages.size() < 2 || !is_answer(messages[messages.size() - 2])) return;
  Json& earlier = messages[messages.size() - 2];
  Json& last = messages.back();
  if (last.contains("reasoning_content") || is_trained_answer(earlier, true) != is_trained_answer(last, true)) return;
  for (Json& call : last["tool_calls"]) earlier["tool_calls"].push_back(std::move(call));
  messages.erase(messages.size() - 1);
}

void ChatReader::settle_calls(Json& message, size_t number) {
  // OpenAI's older files have one call in the second.
  for (const char* key : {"tool_calls", "function_call"}) {
    if (!message.contains(key)) continue;
    Json calls = calls_of(std::move(message.at(key)), number);
    message.erase(key);
    if (!calls.empty()) message["tool_calls"] = std::move(calls);
  }
  if (!options_.tools_as_text || !has_tool_calls(message)) return;
  settle_content(message, number, /*heeds_weights=*/false);
  std::string text = message.value("content", Json()).is_string() ? message.at("content") : "";
  for (const Json& call : message.at("tool_calls"))
    text += (text.empty() ? "" : "\n") + spaced_json(call.at("function"));
  message["content"] = std::move(text);
  message.erase("tool_calls");
  has_calls_as_text_ = true;
}

}  // namespace shardtune::data
