#pragma once

#include <functional>
#include <string>

#include "serve/http.h"
#include "serve/openai_request.h"

namespace shardtune::serve {

// Waits for the request's next event, as infer/json_request.h has them. Throws a failure as a Refusal.
using NextEvent = std::function<Json()>;

// A whole answer or a stream. Either waits for the first event, so that the status tells what is wrong with a prompt.
Response openai_answer(const OpenAiRequest& request, NextEvent next);

// An item of /v1/models. `created` is in seconds since 1970.
Json openai_model(const std::string& id, int64_t created);

}  // namespace shardtune::serve
