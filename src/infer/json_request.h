#pragma once

#include <exception>
#include <functional>

#include "base/json_fwd.h"
#include "infer/decoding.h"
#include "infer/inference.h"

// Requests in and events out, as docs/evaluation.md describes them. `chat --json` carries them as lines, and `serve`
// between its threads, so nothing above this file knows how tokens are generated.
namespace shardtune::infer {

struct Reader {
  std::function<void(Json event)> hear;
  std::function<bool()> has_left;                       // Ends the request before the next pass.
  std::function<void(const std::exception_ptr&)> fail;  // Heard once, in place of the remaining events.
};

// Answers several requests at once, each as it would alone.
struct Responder {
  // Throws InputError for a bad request, before its first event.
  std::function<void(const Json& request, Reader)> start;
  // One pass for all that have started. Returns whether any is unfinished.
  std::function<bool()> advance;
};

// Reads the weights, and then runs `work`. A request's fields override `decoding`. A model with a head answers with its
// label within `start`. At most `at_once` choices are written together.
void with_responder(const ModelInUse& model, const Decoding& decoding, int64_t at_once,
                    const std::function<void(const Responder&)>& work);

}  // namespace shardtune::infer
