#include "serve/model_server.h"

#include <unistd.h>

#include <csignal>
#include <ctime>
#include <optional>

#include "base/environment.h"
#include "base/log.h"
#include "serve/guard.h"
#include "serve/model_thread.h"

namespace shardtune::serve {
namespace {

// A body that is too large is still read, up to a point, so that its sender gets to see the refusal.
constexpr int64_t kMostBodyBytes = 64 << 20;

// It writes no files, so there is nothing to finish.
void end_on_signal(int /*signal*/) {
  constexpr std::string_view kNote = "\nthe server has ended\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kNote.data(), kNote.size());
  _exit(0);
}

// A folder also goes by its last part.
void check_name(const std::string& asked, const std::string& name) {
  if (asked.empty() || asked == name || asked == (fs::path(name) / "").parent_path().filename().string()) return;
  throw Refusal(Status::kNotFound, fmt::format("there is no model '{}'; this server has '{}'", asked, name), "model");
}

}  // namespace

void serve_model(const infer::ModelInUse& model, const Options& options,
                 const std::function<void(const std::string& url)>& on_ready) {
  const bool has_only_studios_token =
      !environment_variable(kServeTokenVariable) && environment_variable(kStudioTokenVariable);
  const Guard guard({.what = "server",
                     .bind = options.bind,
                     .host_names = options.host_names,
                     .token_variable = has_only_studios_token ? kStudioTokenVariable : kServeTokenVariable});
  Server server("the API is under /v1, and the server",
                [&](const Request& request, const Handler& handler) { return guard.answer(request, handler); });
  std::optional<ModelThread> thread;

  const Json card = openai_model(options.name, std::time(nullptr));
  server.route("GET", "/v1/models", [&](const Request& /*request*/) {
    return Response::of(Json{{"object", "list"}, {"data", Json::array({card})}});
  });
  // A name may have slashes, which a parameter does not match.
  const std::string models = "/v1/models/";
  server.route("GET", models + R"([\s\S]+)", [&](const Request& request) {
    check_name(request.path.substr(models.size()), options.name);
    return Response::of(card);
  });
  const auto complete = [&](Endpoint endpoint) {
    return [&, endpoint](const Request& request) {
      OpenAiRequest asked = OpenAiRequest::read(request.json(), endpoint);
      check_name(std::exchange(asked.model, options.name), options.name);
      return openai_answer(asked, thread->ask(asked.wanted, request.is_abandoned));
    };
  };
  server.route("POST", "/v1/chat/completions", complete(Endpoint::kChat));
  server.route("POST", "/v1/completions", complete(Endpoint::kCompletions));

  std::signal(SIGPIPE, SIG_IGN);
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, end_on_signal);
  // The port is taken first, so that one in use is reported before any weight is read.
  server.serve(options.bind, kMostBodyBytes, [&](const comm::Address& address) {
    thread.emplace(model, options.decoding, options.batch);
    log::info("{} is ready{}; press Ctrl-C to end it", options.name,
              is_every_address(address) ? " on every address of this host" : "");
    log::info("base URL: {}/v1, API key: {}", url_of(address), guard.needs_token() ? "the token" : "any");
    on_ready(guard.url_to_open(address));
  });
}

}  // namespace shardtune::serve
