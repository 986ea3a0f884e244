#include "infer/json_request.h"

#include <algorithm>

#include "base/json.h"
#include "base/quantity.h"
#include "data/read/cells.h"
#include "data/schema/messages.h"
#include "data/schema/row_chat.h"
#include "data/text_tools.h"
#include "infer/chat_session.h"
#include "infer/choice_events.h"
#include "infer/labeller.h"

namespace shardtune::infer {
namespace {

// A head reads a text in one pass, whose memory is set aside before the first request.
constexpr int64_t kLongestTextToLabel = 8192;

struct Wish {
  Decoding decoding;
  Choices choices;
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
      wish.choices.per_prompt = std::max(value.get<int64_t>(), int64_t{1});
    } else if (name == "logprobs") {
      wish.choices.likeliest = std::max(value.get<int64_t>(), int64_t{0});
    } else if (name == "echo" && request.contains("prompts")) {
      wish.choices.echoes = value.get<bool>();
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

std::shared_ptr<ChoiceEvents> start_request(ChatSession& session, const Decoding& defaults, const Json& request,
                                            Reader reader) {
  const auto [wish, prompts, prompt_tokens] = accept(request, session, defaults, session.max_positions());
  const ChatSession::Style style = session.style_of(wish.decoding);
  reader.hear({{"prompt_tokens", prompt_tokens}});
  const bool continues = request.contains("prompts");
  std::vector<WrittenPrompt> written;
  for (size_t i = 0; i < prompts.size(); ++i) {
    const Json* given = continues ? &request.at("prompts")[i] : nullptr;
    const std::string text = given == nullptr ? ""
                             : given->is_string()
                                 ? given->get<std::string>()
                                 : session.format().tokenizer().decode(prompts[i], /*skip_special=*/true);
    const int64_t max_tokens = std::min(wish.decoding.max_tokens, session.max_positions() - std::ssize(prompts[i]));
    written.push_back({{{prompts[i], max_tokens}, continues}, text});
  }
  return ChoiceEvents::start(session, written, wish.choices, style, std::move(reader));
}

void respond_in_batch(ChatSession& session, const Decoding& defaults,
                      const std::function<void(const Responder&)>& work) {
  std::vector<std::shared_ptr<ChoiceEvents>> requests;
  const auto start = [&](const Json& request, Reader reader) {
    requests.push_back(start_request(session, defaults, request, std::move(reader)));
  };
  const auto advance = [&] {
    try {
      if (session.batch().size() > 0) session.batch().advance();
    } catch (const std::exception&) {
      session.batch().clear();
      for (const auto& request : std::exchange(requests, {})) request->fail(std::current_exception());
    }
    std::erase_if(requests, std::mem_fn(&ChoiceEvents::is_over));
    return session.batch().size() > 0;
  };
  work({start, advance});
}

void write_labels(const ChatSession& session, const Labeller& label, int64_t longest, const Json& request,
                  const Reader& reader) {
  const auto [wish, prompts, prompt_tokens] = accept(request, session, {}, longest + 1);
  if (wish.choices.likeliest || wish.choices.echoes || wish.choices.per_prompt > 1)
    throw InputError("this model has a head for labels, and writes no tokens; leave out logprobs, echo and n");
  reader.hear({{"prompt_tokens", prompt_tokens}});
  const std::vector<std::span<const int32_t>> texts(prompts.begin(), prompts.end());
  for (size_t done = 0; const Json& one : label(texts)) {
    reader.hear({{"text", label_as_text(one)}});
    Json end = {{"finish_reason", "stop"}, {"completion_tokens", 0}};
    if (one.contains("probabilities")) end["probabilities"] = one.at("probabilities");
    if (++done < texts.size()) end["more"] = true;
    reader.hear(std::move(end));
  }
}

}  // namespace

void with_responder(const ModelInUse& model, const Decoding& decoding, int64_t at_once,
                    const std::function<void(const Responder&)>& work) {
  ChatSession session(model, decoding);
  if (session.settings().config.head.outputs > 0) {
    const int64_t longest = std::min(session.max_positions(), kLongestTextToLabel);
    return with_labeller(model, session.settings(), longest, [&](const Labeller& label) {
      work({[&](const Json& request, const Reader& reader) { write_labels(session, label, longest, request, reader); },
            [] { return false; }});
    });
  }
  session.check_can_chat();
  session.with_model({.at_once = at_once, .follows_free_memory = true},
                     [&] { respond_in_batch(session, decoding, work); });
}

}  // namespace shardtune::infer
