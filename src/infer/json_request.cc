#include "infer/json_request.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/json.h"
#include "base/quantity.h"
#include "data/read/cells.h"
#include "data/schema/messages.h"
#include "data/schema/row_chat.h"
#include "data/text_tools.h"
#include "infer/chat_session.h"
#include "infer/labeller.h"

namespace shardtune::infer {
namespace {

// A head reads a text in one pass, whose memory is set aside before the first request.
constexpr int64_t kLongestTextToLabel = 8192;

struct Wish {
  Decoding decoding;
  int64_t choices = 1;               // For each prompt.
  std::optional<int64_t> likeliest;  // As ChatSession::answer takes it.
  bool echoes = false;
};

Wish wish_in(const Json& request, const Decoding& defaults) {
  Wish wish{defaults};
  Decoding& decoding = wish.decoding;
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
    } else if (name == "n") {
      wish.choices = std::max(value.get<int64_t>(), int64_t{1});
    } else if (name == "logprobs") {
      wish.likeliest = std::max(value.get<int64_t>(), int64_t{0});
    } else if (name == "echo" && request.contains("prompts")) {
      wish.echoes = value.get<bool>();
    } else if (name != "prompts" && (request.contains("prompts") ||
                                     (name != "messages" && name != "tools" && name != "chat_template_kwargs"))) {
      throw InputError("a request has no field {}; give messages, and any of the flags' names", data::excerpt(name));
    }
  }
  return wish;
}

// The request is read as a row of chats is, so that its tools reach the model as they did in training.
data::Chat chat_in(const Json& request, const ChatSession& session) {
  data::Row row{.cells = {{"messages", request.value("messages", Json())}}};
  if (!row.cells["messages"].is_array() || row.cells["messages"].empty())
    throw InputError("the request has no messages; give a list of them");
  for (const char* name : {"tools", "chat_template_kwargs"}) {
    if (request.contains(name)) row.cells[name] = request.at(name);
  }
  const data::DataOptions& trained = session.model().recipe.data;
  const data::DataOptions options{.tools_as_text = trained.tools_as_text, .ignores_weights = true};
  const data::Columns columns{
      .format = trained.format == data::Format::kShareGpt ? trained.format : data::Format::kMessages,
      .input = "messages",
      .writes_tool_calls = session.format().writes_tool_calls()};
  data::RowChat turns(row, columns, options);
  data::Chat chat = turns.complete(turns.whole_chat(), session.format().tokenizer());
  const Json opening = data::is_system(chat.messages.front()) ? Json::array() : session.opening();
  chat.messages.insert(chat.messages.begin(), opening.begin(), opening.end());
  return chat;
}

std::vector<generate::Tokens> prompts_in(const Json& request, const ChatSession& session) {
  const data::ChatFormat& format = session.format();
  const bool has_head = session.settings().config.head.outputs > 0;
  const auto head_input = [&](const Json& messages, const Json& variables) {
    return was_trained_on_chats(session.model()) || messages.size() > session.opening().size() + 1
               ? format.head_input_of_chat(messages, variables)
               : format.head_input(messages);
  };
  if (!request.contains("prompts")) {
    data::Chat chat = chat_in(request, session);
    if (has_head) return {head_input(chat.messages, chat.variables)};
    if (data::is_answer(chat.messages.back()))
      throw InputError("the last message is an answer; end with one to answer");
    return {format.prompt_after(std::move(chat.messages), chat.variables)};
  }
  std::vector<generate::Tokens> prompts;
  for (const Json& prompt : request.at("prompts")) {
    if (!prompt.is_string()) {
      prompts.push_back(data::as_ids(prompt, "prompt", /*are_labels=*/false));
    } else if (has_head) {
      Json messages = session.opening();
      messages.push_back(data::make_message("user", prompt.get<std::string>()));
      prompts.push_back(head_input(messages, Json::object()));
    } else {
      prompts.push_back(format.raw_prompt(prompt.get<std::string>()));
    }
  }
  if (prompts.empty()) throw InputError("the list of prompts is empty; give one at least");
  return prompts;
}

struct Accepted {
  Wish wish;
  std::vector<generate::Tokens> prompts;
  int64_t prompt_tokens = 0;
};

Accepted accept(const Json& request, const ChatSession& session, const Decoding& defaults, int64_t positions) {
  try {
    Accepted accepted{.prompts = prompts_in(request, session)};
    accepted.wish = wish_in(request, defaults);
    for (const generate::Tokens& prompt : accepted.prompts) {
      if (std::ssize(prompt) >= positions) {
        throw InputError("the {} has {} tokens, which leaves no room in the model's {}; shorten it{}",
                         request.contains("prompts") ? "prompt" : "chat", format_count(std::ssize(prompt)),
                         format_count(positions), request.contains("prompts") ? "" : ", or start a new one");
      }
      session.check(prompt);
      accepted.prompt_tokens += std::ssize(prompt);
    }
    return accepted;
  } catch (const Json::exception& error) {
    throw InputError("the request is malformed: {}", json_error_text(error));
  }
}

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

Json echo_of(ChatSession& session, const generate::Tokens& prompt, const std::string& text, const Wish& wish,
             const Reader& reader) {
  Json event = {{"text", text}};
  if (!wish.likeliest) return event;
  TokenWriter writer(session.format().tokenizer(), 0);
  Json& tokens = event["tokens"];
  tokens.push_back(writer.next({.token = {prompt.front()}}));
  tokens.front().update({{"logprob", nullptr}, {"top_logprobs", nullptr}});
  session.score(prompt, *wish.likeliest, [&](const generate::TokenScores& scores) {
    tokens.push_back(writer.next(scores));
    return !reader.has_left();
  });
  return event;
}

Json end_of_choice(Json event, bool is_last) {
  if (!is_last) event["more"] = true;
  return event;
}

void write_choices(ChatSession& session, const Decoding& defaults, const Json& request, const Reader& reader) {
  const auto [wish, prompts, prompt_tokens] = accept(request, session, defaults, session.max_positions());
  session.set_decoding(wish.decoding);
  reader.hear({{"prompt_tokens", prompt_tokens}});
  const text::Tokenizer& tokenizer = session.format().tokenizer();
  const bool continues = request.contains("prompts");
  for (size_t i = 0; i < prompts.size(); ++i) {
    const Json* given = continues ? &request.at("prompts")[i] : nullptr;
    const std::string text = given == nullptr     ? ""
                             : given->is_string() ? given->get<std::string>()
                                                  : tokenizer.decode(prompts[i], /*skip_special=*/true);
    const Json echo = wish.echoes ? echo_of(session, prompts[i], text, wish, reader) : Json();
    const int64_t max_tokens = std::min(wish.decoding.max_tokens, session.max_positions() - std::ssize(prompts[i]));
    for (int64_t choice = 1; choice <= wish.choices; ++choice) {
      if (wish.echoes) reader.hear(echo);
      TokenWriter writer(tokenizer, characters_in(text));
      const auto tell = [&](std::string_view piece, std::span<const generate::TokenScores> scores) {
        Json event = {{"text", piece}};
        for (const generate::TokenScores& one : scores) event["tokens"].push_back(writer.next(one));
        if (!piece.empty() || !scores.empty()) reader.hear(std::move(event));
        return !reader.has_left();
      };
      const ChatSession::Answer answer = session.answer({{prompts[i], max_tokens}, continues}, wish.likeliest, tell);
      const bool is_last = reader.has_left() || (choice == wish.choices && i + 1 == prompts.size());
      reader.hear(
          end_of_choice({{"finish_reason", answer.finish_reason()}, {"completion_tokens", answer.tokens}}, is_last));
      if (is_last) return;
    }
  }
}

void write_labels(const ChatSession& session, const Labeller& label, int64_t longest, const Json& request,
                  const Reader& reader) {
  const auto [wish, prompts, prompt_tokens] = accept(request, session, {}, longest + 1);
  if (wish.likeliest || wish.echoes || wish.choices > 1)
    throw InputError("this model has a head for labels, and writes no tokens; leave out logprobs, echo and n");
  reader.hear({{"prompt_tokens", prompt_tokens}});
  const std::vector<std::span<const int32_t>> texts(prompts.begin(), prompts.end());
  for (size_t done = 0; const Json& one : label(texts)) {
    reader.hear({{"text", label_as_text(one)}});
    Json end = {{"finish_reason", "stop"}, {"completion_tokens", 0}};
    if (one.contains("probabilities")) end["probabilities"] = one.at("probabilities");
    reader.hear(end_of_choice(std::move(end), ++done == texts.size()));
  }
}

}  // namespace

void with_responder(const ModelInUse& model, const Decoding& decoding,
                    const std::function<void(const Responder&)>& work) {
  ChatSession session(model, decoding);
  if (session.settings().config.head.outputs > 0) {
    const int64_t longest = std::min(session.max_positions(), kLongestTextToLabel);
    return with_labeller(model, session.settings(), longest, [&](const Labeller& label) {
      work([&](const Json& request, const Reader& reader) { write_labels(session, label, longest, request, reader); });
    });
  }
  session.check_can_chat();
  session.with_model([&] {
    work([&](const Json& request, const Reader& reader) { write_choices(session, decoding, request, reader); });
  });
}

}  // namespace shardtune::infer
