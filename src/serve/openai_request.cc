#include "serve/openai_request.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <random>

#include "serve/fields.h"
#include "serve/http.h"

namespace shardtune::serve {
namespace {

constexpr int64_t kMostTokens = 1 << 20;
constexpr int64_t kMostChoices = 128;
constexpr int64_t kMostLikeliest = 20;
constexpr int64_t kUsualCompletionTokens = 16;  // OpenAI's.

// Clients send these as a matter of course. With such values they change nothing.
void drop_idle_fields(Json& body) {
  const Json idle = {{"presence_penalty", 0},
                     {"frequency_penalty", 0},
                     {"min_p", 0},
                     {"best_of", 1},
                     {"suffix", ""},
                     {"logprobs", false},
                     {"echo", false},
                     {"store", false},
                     {"logit_bias", Json::object()},
                     {"tools", Json::array()},
                     {"tool_choice", "auto"},
                     {"parallel_tool_calls", true},
                     {"modalities", Json::array({"text"})},
                     {"response_format", {{"type", "text"}}}};
  for (const auto& [name, value] : idle.items()) {
    if (field_of(body, name) == value) body.erase(name);
  }
  if (field_of(body, "tool_choice") == "none") {
    body.erase("tool_choice");
    body.erase("tools");
  }
  if (field_of(body, "tools").is_null()) body.erase("parallel_tool_calls");
  for (const char* label : {"user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier"})
    body.erase(label);
}

Json chat_in(const Json& body) {
  refuse_other_fields(body, {"model", "messages", "tools", "chat_template_kwargs", "stream", "stream_options",
                             "max_tokens", "max_completion_tokens", "temperature", "top_p", "top_k",
                             "repetition_penalty", "seed", "stop", "n", "logprobs", "top_logprobs"});
  Json wanted = {{"messages", field_of(body, "messages")}};
  if (!wanted["messages"].is_array() || wanted["messages"].empty()) refuse_field("messages", "a list of messages");
  for (Json& message : wanted["messages"]) {
    if (message.is_object() && field_of(message, "role") == "developer") message["role"] = "system";
  }
  if (const Json& tools = field_of(body, "tools"); !tools.is_null()) {
    const auto is_function = [](const Json& tool) { return field_of(field_of(tool, "function"), "name").is_string(); };
    if (!tools.is_array() || !std::ranges::all_of(tools, is_function))
      refuse_field("tools", R"(a list of {"type": "function", "function": {"name": ...}})");
    wanted["tools"] = tools;
  }
  if (const Json variables = object_field(body, "chat_template_kwargs"); !variables.empty())
    wanted["chat_template_kwargs"] = variables;
  for (const char* name : {"max_tokens", "max_completion_tokens"}) {
    if (const std::optional<int64_t> most = integer_field(body, name, 1, kMostTokens)) wanted["max_tokens"] = *most;
  }
  const int64_t likeliest = integer_field(body, "top_logprobs", 0, kMostLikeliest).value_or(0);
  if (flag_field(body, "logprobs")) {
    wanted["logprobs"] = likeliest;
  } else if (likeliest > 0) {
    refuse_field("logprobs", "true if top_logprobs is given");
  }
  return wanted;
}

Json completion_in(const Json& body) {
  refuse_other_fields(body, {"model", "prompt", "stream", "stream_options", "max_tokens", "temperature", "top_p",
                             "top_k", "repetition_penalty", "seed", "stop", "n", "logprobs", "echo"});
  const Json& prompt = field_of(body, "prompt");
  const bool is_list = prompt.is_array() && !prompt.empty() && !prompt.front().is_number();
  Json wanted = {{"prompts", is_list ? prompt : Json::array({prompt})},
                 {"max_tokens", integer_field(body, "max_tokens", 0, kMostTokens).value_or(kUsualCompletionTokens)},
                 {"echo", flag_field(body, "echo")}};
  for (const Json& one : wanted["prompts"]) {
    if (!one.is_string() && !(one.is_array() && std::ranges::all_of(one, &Json::is_number_unsigned)))
      refuse_field("prompt", "a text, a list of token ids, or a list of either");
  }
  if (const std::optional<int64_t> likeliest = integer_field(body, "logprobs", 0, kMostLikeliest))
    wanted["logprobs"] = *likeliest;
  return wanted;
}

void add_sampling(const Json& body, Json& wanted) {
  const auto take = [&](const char* name, const auto& value) {
    if (value) wanted[name] = *value;
  };
  take("n", integer_field(body, "n", 1, kMostChoices));
  take("temperature", number_field(body, "temperature", 0, 100));
  take("top_p", number_field(body, "top_p", 0, 1));
  take("top_k", integer_field(body, "top_k", 0, std::numeric_limits<int32_t>::max()));
  take("repetition_penalty", number_field(body, "repetition_penalty", 0.01, 100));
  using Seed = std::numeric_limits<int64_t>;
  wanted["seed"] =
      static_cast<uint64_t>(integer_field(body, "seed", Seed::min(), Seed::max()).value_or(std::random_device()()));
  const Json& stop = field_of(body, "stop");
  if (stop.is_null()) return;
  wanted["stop"] = stop.is_array() ? stop : Json::array({stop});
  for (const Json& text : wanted["stop"]) {
    if (!text.is_string() || text.get<std::string>().empty()) refuse_field("stop", "a text, or a list of texts");
  }
}

}  // namespace

OpenAiRequest OpenAiRequest::read(Json body, Endpoint endpoint) {
  drop_idle_fields(body);
  Json wanted = endpoint == Endpoint::kChat ? chat_in(body) : completion_in(body);
  add_sampling(body, wanted);
  if (std::ssize(field_of(wanted, "prompts")) * wanted.value("n", int64_t{1}) > kMostChoices)
    refuse_field("prompt", fmt::format("few enough for {} choices in all", kMostChoices));
  return {.endpoint = endpoint,
          .model = text_field(body, "model"),
          .streams = flag_field(body, "stream"),
          .streams_usage = flag_field(object_field(body, "stream_options"), "include_usage"),
          .wanted = std::move(wanted)};
}

}  // namespace shardtune::serve
