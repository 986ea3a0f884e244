// `chat --json`: requests in and events out, a line each.
#include <atomic>
#include <csignal>

#include "base/json.h"
#include "data/text_tools.h"
#include "infer/conversation.h"
#include "infer/json_request.h"

namespace shardtune::infer {
namespace {

std::atomic<bool> is_interrupted;

}  // namespace

void chat_in_json(const ModelInUse& model, const Decoding& decoding,
                  const std::function<std::optional<std::string>()>& read, const Printer& print) {
  std::signal(SIGUSR1, [](int /*signal*/) { is_interrupted = true; });
  std::exception_ptr failure;
  const Reader reader{
      [&](const Json& event) { print(event.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n"); },
      [] { return is_interrupted.load(); }, [&](const std::exception_ptr& error) { failure = error; }};
  with_responder(model, decoding, kUsualBatch, [&](const Responder& responder) {
    while (const std::optional<std::string> line = read()) {
      if (data::is_blank(*line)) continue;
      is_interrupted = false;
      try {
        responder.start(Json::parse(*line), reader);
      } catch (const Json::exception& error) {
        reader.hear({{"error", "the request is malformed: " + json_error_text(error)}});
      } catch (const InputError& error) {
        reader.hear({{"error", error.what()}});
      }
      while (responder.advance() && !failure) continue;
      if (failure) std::rethrow_exception(failure);
    }
  });
}

}  // namespace shardtune::infer
