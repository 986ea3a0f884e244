#include "studio/studio.h"

#include <unistd.h>

#include <csignal>
#include <thread>

#include "base/log.h"
#include "serve/guard.h"
#include "studio/routes/routes.h"

namespace shardtune::studio {
namespace {

constexpr auto kTick = std::chrono::seconds(1);
constexpr auto kLongestIdleChat = std::chrono::minutes(5);

// Nothing is held in memory alone, so there is nothing to save.
void end_on_signal(int /*signal*/) {
  constexpr std::string_view kNote = "\nthe studio has ended; runs that are under way go on\n";
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, kNote.data(), kNote.size());
  _exit(0);
}

void keep_house(const std::stop_token& stop, Services& services) {
  for (std::string last_failure; !stop.stop_requested(); std::this_thread::sleep_for(kTick)) {
    try {
      services.sessions.dismiss_idle(kLongestIdleChat);
      services.advance_queue();
    } catch (const std::exception& error) {
      if (std::exchange(last_failure, error.what()) != error.what()) log::warn("the queue waits: {}", error.what());
    }
  }
}

}  // namespace

void serve(const Options& options, const std::function<void(const std::string& url)>& on_listening) {
  const serve::Guard guard(
      {"studio", options.bind, options.host_names, serve::kStudioTokenVariable, /*has_page=*/true});
  Services services(options);
  services.needs_token = guard.needs_token();
  Server server("the studio", [&](const Request& request, const Handler& handler) {
    Response response = guard.answer(request, handler);
    response.body = services.program.without_secrets(std::move(response.body));
    return response;
  });
  server.route("POST", "/api/login", [&](const Request& request) { return guard.log_in(request); });
  add_page_routes(server);
  for (const auto add : {add_about_routes, add_data_routes, add_model_routes, add_recipe_routes, add_run_routes,
                         add_result_routes, add_report_routes, add_chat_routes})
    add(server, services);

  std::signal(SIGPIPE, SIG_IGN);
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, end_on_signal);
  std::jthread housekeeper;
  // An upload that is too large is still read, up to a point, so that the browser gets to see the refusal.
  const int64_t most_body_bytes = options.max_upload_bytes + (int64_t{1} << 30);
  server.serve(options.bind, most_body_bytes, [&](const comm::Address& address) {
    housekeeper = std::jthread([&](const std::stop_token& stop) { keep_house(stop, services); });
    log::info("the studio of {} is ready{}; open this address, and press Ctrl-C to end it",
              services.workspace.root().string(),
              serve::is_every_address(address) ? " on every address of this host" : "");
    on_listening(guard.url_to_open(address));
  });
}

}  // namespace shardtune::studio
