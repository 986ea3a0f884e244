#pragma once

#include <string>

#include "base/json.h"

// OpenAI's API, for `serve` and the studio alike. This file reads its requests, and openai_answer.h writes its answers.
namespace shardtune::serve {

enum class Endpoint : uint8_t { kChat, kCompletions };

struct OpenAiRequest {
  // Throws a Refusal that names any field that is wrong, or that would change the answer and is not supported.
  static OpenAiRequest read(Json body, Endpoint endpoint);

  Endpoint endpoint = Endpoint::kChat;
  std::string model;
  bool streams = false;
  bool streams_usage = false;
  Json wanted;  // As infer/json_request.h takes it.
};

}  // namespace shardtune::serve
