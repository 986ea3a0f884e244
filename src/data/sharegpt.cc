#include "data/sharegpt.h"

#include <algorithm>
#include <array>
#include <deque>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "data/json_row.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

constexpr std::string_view kCall = "function_call";
constexpr std::string_view kResult = "observation";

constexpr std::array<std::pair<std::string_view, std::string_view>, 10> kRoles = {{{"human", "user"},
                                                                                   {"gpt", "assistant"},
                                                                                   {"chatgpt", "assistant"},
                                                                                   {"bing", "assistant"},
                                                                                   {"bard", "assistant"},
                                                                                   {"model", "assistant"},
                                                                                   {"function-call", kCall},
                                                                                   {"tool_call", kCall},
                                                                                   {"function_response", kResult},
                                                                                   {"function-response", kResult}}};

// Empty unless the turn is in ShareGPT's spelling.
std::string role_of(const Json& turn) {
  if (!turn.is_object() || turn.contains("role") || !turn.contains("from")) return "";
  const Json& from = turn.at("from");
  const std::string name = from.is_string() ? lower_case(from.get_ref<const std::string&>()) : from.dump();
  const auto* const known = std::ranges::find(kRoles, name, [](const auto& pair) { return pair.first; });
  return known == kRoles.end() ? name : std::string(known->second);
}

class CallWriter {
 public:
  Json calls_in(const Json& value, size_t number) {
    const auto refuse = [&] {
      return InputError(R"(message {} is a function_call, but not {{"name": "...", "arguments": {{...}}}}; correct it)",
                        number);
    };
    Json functions = value;
    try {
      if (value.is_string()) functions = parse_json_row(value.get_ref<const std::string&>());
    } catch (const InputError&) {
      throw refuse();
    }
    if (!functions.is_array()) functions = Json::array({functions});
    Json calls = Json::array();
    for (Json& function : functions) {
      if (!function.is_object() || !function.contains("name")) throw refuse();
      function.emplace("arguments", Json::object());
      // Mistral's template demands nine letters and digits.
      unanswered_.push_back(fmt::format("call{:05}", ++calls_));
      calls.push_back({{"id", unanswered_.back()}, {"type", "function"}, {"function", std::move(function)}});
    }
    return calls;
  }

  void name_call(Json& result) {
    if (unanswered_.empty()) return;
    result["tool_call_id"] = unanswered_.front();
    unanswered_.pop_front();
  }

 private:
  int64_t calls_ = 0;
  std::deque<std::string> unanswered_;
};

}  // namespace

Json from_sharegpt(Json turns, bool as_calls) {
  CallWriter writer;
  for (size_t number = 1; Json& turn : turns) {
    const size_t own_number = number++;
    const std::string role = role_of(turn);
    if (role.empty()) continue;
    if (!turn.contains("value")) throw InputError(R"(message {} has no "value"; add it)", own_number);
    Json message = {{"role", role}, {"content", std::move(turn.at("value"))}};
    if (turn.contains("weight")) message["weight"] = turn.at("weight");
    Json& content = message.at("content");
    if (role == kCall || role == kResult) {
      message["role"] = role == kCall ? "assistant" : as_calls ? "tool" : "user";
      if (!as_calls && content.is_structured()) content = content.dump();
    }
    if (as_calls && role == kCall) {
      Json calls = writer.calls_in(std::exchange(content, ""), own_number);
      message["tool_calls"] = std::move(calls);
    } else if (as_calls && message.at("role") == "tool") {
      writer.name_call(message);
    }
    turn = std::move(message);
  }
  return turns;
}

bool has_function_calls(const Json& turns) {
  return std::ranges::any_of(turns, [](const Json& turn) { return role_of(turn) == kCall; });
}

Json as_tool_list(Json functions) {
  for (Json& function : functions) {
    if (function.is_object() && !function.contains("function"))
      function = {{"type", "function"}, {"function", function}};
  }
  return functions;
}

}  // namespace shardtune::data
