// `chat --json`: whole chats in and events out, a line each.
#include <algorithm>
#include <atomic>
#include <csignal>

#include "base/json.h"
#include "base/quantity.h"
#include "data/schema/chat_cell.h"
#include "data/schema/messages.h"
#include "data/text_tools.h"
#include "infer/chat_session.h"
#include "infer/conversation.h"

namespace shardtune::infer {
namespace {

std::atomic<bool> is_interrupted;

Decoding decoding_in(const Json& request, Decoding decoding) {
  for (const auto& [name, value] : request.items()) {
    if (name == "max_tokens") {
      decoding.max_tokens = std::max(value.get<int64_t>(), int64_t{0});
    } else if (name == "temperature") {
      decoding.temperature = value.get<double>();
    } else if (name == "top_k") {
      decoding.top_k = value.get<int64_t>();
    } else if (name == "top_p") {
      decoding.top_p = value.get<double>();
    } else if (name == "repetition_penalty") {
      decoding.repetition_penalty = value;
    } else if (name == "seed") {
      decoding.seed = value.get<uint64_t>();
    } else if (name == "stop") {
      decoding.stop = value.get<std::vector<std::string>>();
    } else if (name != "messages") {
      throw InputError("a request has no field {}; give messages, and any of the flags' names", data::excerpt(name));
    }
  }
  return decoding;
}

generate::Tokens prompt_in(const Json& request, const ChatSession& session) {
  const Json given = request.value("messages", Json());
  if (!given.is_array() || given.empty()) throw InputError("the request has no messages; give a list of them");
  const data::DataOptions options{.ignores_weights = true};
  Json messages = data::ChatReader(options, session.format().writes_tool_calls()).read(given);
  if (data::is_answer(messages.back())) throw InputError("the last message is an answer; end with one to answer");
  const Json opening = data::is_system(messages.front()) ? Json::array() : session.opening();
  messages.insert(messages.begin(), opening.begin(), opening.end());
  generate::Tokens prompt = session.format().prompt_after(messages);
  if (std::ssize(prompt) >= session.max_positions()) {
    throw InputError("the chat has {} tokens, which leaves no room in the model's {}; shorten it, or start a new one",
                     format_count(std::ssize(prompt)), format_count(session.max_positions()));
  }
  session.check(prompt);
  return prompt;
}

}  // namespace

void chat_in_json(const ModelInUse& model, const Decoding& decoding,
                  const std::function<std::optional<std::string>()>& read, const Printer& print) {
  std::signal(SIGUSR1, [](int /*signal*/) { is_interrupted = true; });
  ChatSession session(model, decoding);
  session.check_can_chat();
  const auto emit = [&](const Json& event) {
    print(event.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n");
  };
  int64_t most = 0;
  const auto accept = [&](const std::string& line) -> std::optional<generate::Tokens> {
    try {
      const Json request = Json::parse(line);
      generate::Tokens prompt = prompt_in(request, session);
      Decoding wanted = decoding_in(request, decoding);
      wanted.max_tokens = std::min(wanted.max_tokens, session.max_positions() - std::ssize(prompt));
      session.set_decoding(wanted);
      most = wanted.max_tokens;
      return prompt;
    } catch (const Json::exception& error) {
      emit({{"error", "the request is malformed: " + json_error_text(error)}});
    } catch (const InputError& error) {
      emit({{"error", error.what()}});
    }
    return std::nullopt;
  };
  session.with_model([&] {
    while (const std::optional<std::string> line = read()) {
      const std::optional<generate::Tokens> prompt = data::is_blank(*line) ? std::nullopt : accept(*line);
      if (!prompt) continue;
      is_interrupted = false;
      emit({{"prompt_tokens", prompt->size()}});
      const ChatSession::Answer answer =
          session.answer({{*prompt, most}}, std::nullopt, [&](std::string_view text, auto /*scores*/) {
            if (!text.empty()) emit({{"text", text}});
            return !is_interrupted;
          });
      emit({{"finish_reason", answer.is_cut ? "length" : "stop"}, {"completion_tokens", answer.tokens}});
    }
  });
}

}  // namespace shardtune::infer
