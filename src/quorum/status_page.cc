#include "quorum/status_page.h"

#include <httplib.h>
#include <openssl/crypto.h>
#include <unistd.h>

#include "base/error.h"
#include "base/json.h"
#include "base/socket_owner.h"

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

std::string as_html(const Json& status, const std::string& query) {
  std::string page = fmt::format(
      "{}<p>Last quorum: {}. Next: {}.</p>\n<table><tr><th>Replica<th>Address<th>Ranks<th>Share<th>Step"
      "<th>In the last quorum<th>State<th>Last heartbeat\n",
      kHead, status["quorum_id"] == 0 ? "none" : status["quorum_id"].dump(), escaped(status["next_quorum"]));
  for (const Json& replica : status["replicas"]) {
    const char* state = replica["alive"] == false ? "silent" : replica["asking"] == true ? "asking" : "working";
    const std::string share =
        replica["share"].is_null() ? "" : fmt::format("{:.3g}%", 100 * replica["share"].get<double>());
    page += fmt::format("<tr class=\"{0}\"><td>{1}<td>{2}<td>{3}<td>{4}<td>{5}<td>{6}<td>{0}<td>{7:.1f} s ago\n", state,
                        escaped(replica["id"]), escaped(replica["address"]), replica["ranks"].dump(), share,
                        replica["step"].dump(), replica["in_quorum"] == true ? "yes" : "no",
                        replica["heartbeat_age_ms"].get<double>() / 1000);
  }
  return page + fmt::format("</table>\n<p><a href=\"status.json{}\">As JSON</a></p>\n</html>\n", query);
}

bool has_token(const httplib::Request& request, const std::string& token) {
  const std::string given = request.get_param_value("token");
  return given.size() == token.size() && CRYPTO_memcmp(given.data(), token.data(), token.size()) == 0;
}

// A stranger's page in the owner's browser can point its own domain at this host, but the browser then sends that name.
bool is_from_owner(const httplib::Request& request, const comm::Address& server) {
  const std::string host = request.get_header_value("Host");
  const std::string name = host.substr(0, host.find(':'));
  const bool is_domain =
      name.find('.') != std::string::npos && name.find_first_not_of("0123456789.") != std::string::npos;
  if (is_domain && name != server.host) return false;
  return peer_owner({request.local_addr, request.local_port}, {request.remote_addr, request.remote_port}) == geteuid();
}

std::optional<comm::Address> listen_at(httplib::Server& server, comm::Address address) {
  if (address.port != 0) return server.bind_to_port(address.host, address.port) ? std::optional(address) : std::nullopt;
  address.port = server.bind_to_any_port(address.host);
  return address.port > 0 ? std::optional(address) : std::nullopt;
}

}  // namespace

StatusPage::StatusPage(const std::vector<comm::Address>& choices, const std::string& token,
                       const std::function<Json()>& status) {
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
  server_->set_pre_routing_handler([this, token](const httplib::Request& request, httplib::Response& response) {
    if (token.empty() || has_token(request, token) || is_from_owner(request, address_))
      return httplib::Server::HandlerResponse::Unhandled;
    response.status = httplib::Forbidden_403;
    response.set_content(
        "this page is for the user who started the lighthouse, on its host; from elsewhere, add the ?token= that it "
        "prints when it listens beyond loopback\n",
        "text/plain");
    return httplib::Server::HandlerResponse::Handled;
  });
  server_->Get("/(status)?", [status, token](const httplib::Request& request, httplib::Response& response) {
    const std::string query = !token.empty() && has_token(request, token) ? "?token=" + token : "";
    response.set_content(as_html(status(), query), "text/html; charset=utf-8");
  });
  server_->Get("/status.json", [status](const httplib::Request& /*request*/, httplib::Response& response) {
    response.set_content(status().dump(-1, ' ', false, Json::error_handler_t::replace) + "\n", "application/json");
  });
  listener_ = std::jthread([this] { server_->listen_after_bind(); });
  server_->wait_until_ready();
}

StatusPage::~StatusPage() { server_->stop(); }

}  // namespace shardtune::quorum
