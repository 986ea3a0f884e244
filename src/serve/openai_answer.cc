#include "serve/openai_answer.h"

#include <fmt/format.h>

#include <ctime>
#include <memory>
#include <random>

namespace shardtune::serve {
namespace {

// A choice, or the part of it that one event brings.
struct Choice {
  void add(const Json& event) {
    text += event.value("text", "");
    for (const Json& token : event.value("tokens", Json::array())) tokens.push_back(token);
    if (event.contains("finish_reason")) end = event;
  }

  int64_t index = 0;
  std::string text;
  Json tokens = Json::array();
  Json end;  // The event that ended it, or null.
};

Json chat_logprobs(Json tokens) {
  for (Json& token : tokens) token.erase("offset");
  return {{"content", std::move(tokens)}, {"refusal", nullptr}};
}

// The older form: a list for each field, in which the likeliest tokens always include the chosen one.
Json completion_logprobs(const Json& tokens) {
  Json lists;
  for (const char* name : {"tokens", "token_logprobs", "top_logprobs", "text_offset"}) lists[name] = Json::array();
  for (const Json& token : tokens) {
    Json likeliest;
    for (const Json& other : token.at("top_logprobs"))
      likeliest.emplace(other.at("token").get<std::string>(), Json(other.at("logprob")));
    if (!token.at("logprob").is_null())
      likeliest.emplace(token.at("token").get<std::string>(), Json(token.at("logprob")));
    lists["tokens"].push_back(token.at("token"));
    lists["token_logprobs"].push_back(token.at("logprob"));
    lists["top_logprobs"].push_back(std::move(likeliest));
    lists["text_offset"].push_back(token.at("offset"));
  }
  return lists;
}

class Completion {
 public:
  Completion(const OpenAiRequest& request, NextEvent next)
      : next_(std::move(next)),
        is_chat_(request.endpoint == Endpoint::kChat),
        has_logprobs_(request.wanted.contains("logprobs")),
        streams_(request.streams),
        streams_usage_(request.streams_usage),
        heading_{{"id", fmt::format("{}-{:08x}{:08x}", is_chat_ ? "chatcmpl" : "cmpl", std::random_device()(),
                                    std::random_device()())},
                 {"object", !is_chat_  ? "text_completion"
                            : streams_ ? "chat.completion.chunk"
                                       : "chat.completion"},
                 {"created", std::time(nullptr)},
                 {"model", request.model}},
        prompt_tokens_(next_().at("prompt_tokens")) {}

  Json whole() {
    Json choices = Json::array();
    for (int64_t index = 0; has_more_; ++index) {
      Choice choice{index};
      while (choice.end.is_null()) choice.add(next_event());
      choices.push_back(written(choice));
    }
    return with(std::move(choices), usage());
  }

  void stream(const Sink& sink) {
    const auto send = [&](const Json& chunk) {
      if (!sink("data: " + to_text(chunk) + "\n\n")) throw Refusal(Status::kBadInput, "the request was given up");
    };
    try {
      for (int64_t index = 0; has_more_; ++index) {
        Json opening = written({index});
        opening["delta"] = {{"role", "assistant"}, {"content", ""}};
        if (is_chat_) send(with(Json::array({opening})));
        for (Choice part; part.end.is_null();) {
          part = {index};
          part.add(next_event());
          send(with(Json::array({written(part)})));
        }
      }
      if (streams_usage_) send(with(Json::array(), usage()));
      sink("data: [DONE]\n\n");
    } catch (const Refusal& refusal) {
      sink("data: " + Response::of(refusal).body + "\n\n");
    }
  }

 private:
  Json next_event() {
    Json event = next_();
    if (!event.contains("finish_reason")) return event;
    completion_tokens_ += event.at("completion_tokens").get<int64_t>();
    has_more_ = event.contains("more");
    return event;
  }

  Json written(const Choice& choice) const {
    Json json = {{"index", choice.index}};
    if (!is_chat_) {
      json["text"] = choice.text;
    } else if (!streams_) {
      json["message"] = {{"role", "assistant"}, {"content", choice.text}, {"refusal", nullptr}};
    } else {
      json["delta"] = choice.end.is_null() ? Json{{"content", choice.text}} : Json::object();
    }
    const bool has_logprobs = has_logprobs_ && (!streams_ || !choice.tokens.empty());
    json["logprobs"] = !has_logprobs ? Json()
                       : is_chat_    ? chat_logprobs(choice.tokens)
                                     : completion_logprobs(choice.tokens);
    json["finish_reason"] = choice.end.is_null() ? Json() : choice.end.at("finish_reason");
    if (choice.end.contains("probabilities")) json["probabilities"] = choice.end.at("probabilities");
    return json;
  }

  Json with(Json choices, Json usage = nullptr) const {
    Json all = heading_;
    all["choices"] = std::move(choices);
    if (!streams_ || streams_usage_) all["usage"] = std::move(usage);
    return all;
  }

  Json usage() const {
    return {{"prompt_tokens", prompt_tokens_},
            {"completion_tokens", completion_tokens_},
            {"total_tokens", prompt_tokens_ + completion_tokens_}};
  }

  NextEvent next_;
  bool is_chat_;
  bool has_logprobs_;
  bool streams_;
  bool streams_usage_;
  Json heading_;
  int64_t prompt_tokens_;
  int64_t completion_tokens_ = 0;
  bool has_more_ = true;
};

}  // namespace

Response openai_answer(const OpenAiRequest& request, NextEvent next) {
  const auto completion = std::make_shared<Completion>(request, std::move(next));
  if (!request.streams) return Response::of(completion->whole());
  return {.type = "text/event-stream", .stream = [completion](const Sink& sink) { completion->stream(sink); }};
}

Json openai_model(const std::string& id, int64_t created) {
  return {{"id", id}, {"object", "model"}, {"created", created}, {"owned_by", "shardtune"}};
}

}  // namespace shardtune::serve
