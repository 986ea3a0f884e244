#include "quorum/status_page.h"

#include <httplib.h>

#include "base/error.h"
#include "base/json.h"

namespace shardtune::quorum {
namespace {

constexpr std::string_view kHead = R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta http-equiv="refresh" content="1"><title>shardtune lighthouse</title>
<style>
body { font: 15px system-ui, sans-serif; margin: 2em; color-scheme: light dark; }
th, td { padding: .3em 1.5em .3em 0; text-align: left; }
.silent { color: #c33; }
</style>
<h1>shardtune lighthouse</h1>
)";

// Ids and addresses come from whoever calls.
std::string escaped(const Json& text) {
  std::string out;
  for (const char c : text.get<std::string>()) {
    out += c == '<' || c == '>' || c == '&' ? fmt::format("&#{};", static_cast<int>(c)) : std::string(1, c);
  }
  return out;
}

std::string as_html(const Json& status) {
  std::string page = fmt::format(
      "{}<p>Last quorum: {}. Next: {}.</p>\n<table><tr><th>Replica<th>Address<th>Ranks<th>Step<th>In the last quorum"
      "<th>State<th>Last heartbeat\n",
      kHead, status["quorum_id"] == 0 ? "none" : status["quorum_id"].dump(), escaped(status["next_quorum"]));
  for (const Json& replica : status["replicas"]) {
    const char* state = replica["alive"] == false ? "silent" : replica["asking"] == true ? "asking" : "working";
    page += fmt::format("<tr class=\"{0}\"><td>{1}<td>{2}<td>{3}<td>{4}<td>{5}<td>{0}<td>{6:.1f} s ago\n", state,
                        escaped(replica["id"]), escaped(replica["address"]), replica["ranks"].dump(),
                        replica["step"].dump(), replica["in_quorum"] == true ? "yes" : "no",
                        replica["heartbeat_age_ms"].get<double>() / 1000);
  }
  return page + "</table>\n<p><a href=\"status.json\">As JSON</a></p>\n</html>\n";
}

std::optional<comm::Address> listen_at(httplib::Server& server, comm::Address address) {
  if (address.port != 0) return server.bind_to_port(address.host, address.port) ? std::optional(address) : std::nullopt;
  address.port = server.bind_to_any_port(address.host);
  return address.port > 0 ? std::optional(address) : std::nullopt;
}

}  // namespace

StatusPage::StatusPage(const std::vector<comm::Address>& choices, const std::function<Json()>& status) {
  for (const comm::Address& choice : choices) {
    // A server that has failed to listen cannot try again.
    server_ = std::make_unique<httplib::Server>();
    // By default it would share a port that is taken.
    server_->set_socket_options([](int socket) {
      const int yes = 1;
      setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes));
    });
    address_ = listen_at(*server_, choice).value_or(comm::Address());
    if (address_.port != 0) break;
  }
  if (address_.port == 0) {
    throw InputError("cannot listen on {}: the port is taken, or that is no address of this host; change --status_bind",
                     choices.front().text());
  }
  // An open browser would otherwise hold a thread, and delay the exit.
  server_->set_keep_alive_max_count(1).set_keep_alive_timeout(1);
  server_->Get("/(status)?", [status](const httplib::Request& /*request*/, httplib::Response& response) {
    response.set_content(as_html(status()), "text/html; charset=utf-8");
  });
  server_->Get("/status.json", [status](const httplib::Request& /*request*/, httplib::Response& response) {
    response.set_content(status().dump(-1, ' ', false, Json::error_handler_t::replace) + "\n", "application/json");
  });
  listener_ = std::jthread([this] { server_->listen_after_bind(); });
  server_->wait_until_ready();
}

StatusPage::~StatusPage() { server_->stop(); }

}  // namespace shardtune::quorum
