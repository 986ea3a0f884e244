#pragma once

#include <functional>

#include "base/json_fwd.h"
#include "infer/decoding.h"
#include "infer/inference.h"

// Requests in and events out, as docs/evaluation.md describes them. `chat --json` carries them as lines, and `serve`
// between its threads, so nothing above this file knows how tokens are generated.
namespace shardtune::infer {

struct Reader {
  std::function<void(Json event)> hear;
  std::function<bool()> has_left;  // Ends the request after the token at hand.
};

// Throws InputError for a bad request, before its first event.
using Responder = std::function<void(const Json& request, const Reader&)>;

// Reads the weights, and then runs `work`. A request's fields override `decoding`. A model with a head answers with its
// label.
void with_responder(const ModelInUse& model, const Decoding& decoding,
                    const std::function<void(const Responder&)>& work);

}  // namespace shardtune::infer
