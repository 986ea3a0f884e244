// The one file that knows cpp-httplib.
#include <absl/strings/ascii.h>
#include <absl/strings/str_replace.h>
#include <fmt/ranges.h>
#include <httplib.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/error.h"
#include "base/log.h"
#include "base/socket_owner.h"
#include "serve/http.h"

namespace shardtune::serve {
namespace {

// An open connection holds a thread, and each tab of a browser opens up to six.
constexpr size_t kUsualThreads = 8;
constexpr size_t kMostThreads = 256;
constexpr int kPatienceSeconds = 60;
constexpr size_t kFilePieceBytes = 1 << 20;
constexpr std::array<std::string_view, 6> kMethods = {"GET", "OPTIONS", "POST", "PUT", "PATCH", "DELETE"};

Request translated(const httplib::Request& given, const httplib::ContentReader* reader) {
  const std::optional<uid_t> user =
      peer_owner({given.local_addr, given.local_port}, {given.remote_addr, given.remote_port});
  Request request{.method = given.method,
                  .path = given.path,
                  .query = {given.params.begin(), given.params.end()},
                  .path_params = {given.path_params.begin(), given.path_params.end()},
                  .is_from_owner = user == geteuid(),
                  .is_abandoned = given.is_connection_closed};
  for (const auto& [name, value] : given.headers) {
    std::string& joined = request.headers[absl::AsciiStrToLower(name)];
    joined += joined.empty() ? value : ", " + value;
  }
  request.receive = [reader](const Sink& sink) {
    return reader == nullptr || (*reader)([&](const char* bytes, size_t count) { return sink({bytes, count}); });
  };
  return request;
}

// By then the status has been sent, so all that can tell of a failure is a connection that breaks off.
bool sends(const std::function<bool()>& send) {
  try {
    return send();
  } catch (const std::exception& error) {
    log::warn("an answer broke off: {}", error.what());
    return false;
  }
}

void send_file(const Response& response, httplib::Response& out) {
  const auto file = std::make_shared<const File>(response.file, File::Mode::kRead);
  if (file->size() == 0) return out.set_content("", response.type);
  out.set_content_provider(file->size(), response.type, [file](size_t offset, size_t length, httplib::DataSink& sink) {
    return sends([&] {
      std::string piece(std::min(length, kFilePieceBytes), '\0');
      file->read_at(static_cast<int64_t>(offset), std::as_writable_bytes(std::span(piece)));
      return sink.write(piece.data(), piece.size());
    });
  });
}

void send(Response response, httplib::Response& out) {
  // The library chooses between 200 and 206.
  if (response.status != Status::kOk) out.status = static_cast<int>(response.status);
  for (const auto& [name, value] : response.headers) out.set_header(name, value);
  if (!response.file.empty()) return send_file(response, out);
  if (!response.stream) return out.set_content(std::move(response.body), response.type);
  out.status = static_cast<int>(response.status);
  out.set_chunked_content_provider(
      response.type, [stream = std::move(response.stream)](size_t /*offset*/, httplib::DataSink& sink) {
        return sends([&] {
          // An empty piece would end the answer.
          stream([&](std::string_view piece) { return piece.empty() || sink.write(piece.data(), piece.size()); });
          sink.done();
          return true;
        });
      });
}

// The library would hold the body of a GET in memory, before anyone has asked for a token.
httplib::Server::HandlerResponse refuse_needless_body(const httplib::Request& request, httplib::Response& response) {
  const bool takes_body =
      request.method == "POST" || request.method == "PUT" || request.method == "PATCH" || request.method == "DELETE";
  // Such a request has no body, but the library would take all that follows on the connection for one.
  if (takes_body && !request.has_header("Content-Length") && !request.has_header("Transfer-Encoding"))
    const_cast<httplib::Request&>(request).set_header("Content-Length", "0");
  if (takes_body || !httplib::detail::expect_content(request)) return httplib::Server::HandlerResponse::Unhandled;
  send(Response::of(Refusal(Status::kBadInput, request.method + " takes no body")), response);
  return httplib::Server::HandlerResponse::Handled;
}

}  // namespace

struct Server::Library : httplib::Server {};

Server::Server(std::string subject, Middleware middleware)
    : subject_(std::move(subject)), middleware_(std::move(middleware)), library_(std::make_unique<Library>()) {}

Server::~Server() = default;

void Server::route(const std::string& method, const std::string& path, Handler handler) {
  // The library takes a path without parameters for a regular expression.
  const bool has_parameters = path.find("/:") != std::string::npos;
  const std::string pattern = has_parameters ? path : absl::StrReplaceAll(path, {{".", "\\."}});
  methods_[pattern].push_back(method);
  add(method, pattern, std::move(handler));
}

void Server::add(std::string_view method, const std::string& pattern, Handler handler) {
  expect(std::ranges::count(kMethods, method) > 0, "a method that the library routes");
  const httplib::Server::Handler bare = [this, handler](const httplib::Request& request, httplib::Response& response) {
    send(middleware_(translated(request, nullptr), handler), response);
  };
  // A body stays unread until the handler asks for it.
  const httplib::Server::HandlerWithContentReader with_body =
      [this, handler = std::move(handler)](const httplib::Request& request, httplib::Response& response,
                                           const httplib::ContentReader& reader) {
        send(middleware_(translated(request, &reader), handler), response);
      };
  if (method == "GET") library_->Get(pattern, bare);
  if (method == "OPTIONS") library_->Options(pattern, bare);
  if (method == "POST") library_->Post(pattern, with_body);
  if (method == "PUT") library_->Put(pattern, with_body);
  if (method == "PATCH") library_->Patch(pattern, with_body);
  if (method == "DELETE") library_->Delete(pattern, with_body);
}

// The library's own refusals would bypass the middleware, and come only after it has read the whole body. It takes the
// first route that fits, so these come last.
void Server::refuse_what_has_no_route() {
  for (const auto& [pattern, methods] : methods_) {
    const std::string taken = fmt::format("{}", fmt::join(methods, " or "));
    for (const std::string_view method : kMethods) {
      if (std::ranges::count(methods, method) > 0) continue;
      add(method, pattern, [taken](const Request& request) -> Response {
        throw Refusal(Status::kWrongMethod, fmt::format("{} takes {}", request.path, taken));
      });
    }
  }
  const std::string any_path = R"([\s\S]*)";  // A dot would not match a line break.
  for (const std::string_view method : kMethods) {
    add(method, any_path, [this](const Request& request) -> Response {
      throw Refusal(Status::kNotFound, fmt::format("{} has nothing at {}", subject_, request.path));
    });
  }
}

void Server::serve(comm::Address address, int64_t most_body_bytes,
                   const std::function<void(const comm::Address&)>& on_listening) {
  refuse_what_has_no_route();
  httplib::Server& server = *library_;
  server.set_pre_routing_handler(refuse_needless_body);
  server.new_task_queue = [] { return new httplib::ThreadPool(kUsualThreads, kMostThreads); };
  int listener = -1;
  // The default would let a second server share the port.
  server.set_socket_options([&](int socket) {
    listener = socket;
    const int on = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  });
  server.set_tcp_nodelay(true).set_payload_max_length(most_body_bytes);
  server.set_read_timeout(kPatienceSeconds).set_write_timeout(kPatienceSeconds);

  const std::string wanted = address.text();
  errno = 0;
  if (address.port == 0) {
    address.port = server.bind_to_any_port(address.host);
  } else if (!server.bind_to_port(address.host, address.port)) {
    address.port = -1;
  }
  if (address.port < 0) {
    throw InputError("cannot listen on {}: {}; choose another --bind, where port 0 is any that is free", wanted,
                     errno == EADDRINUSE || errno == EACCES ? std::strerror(errno) : "this host has no such address");
  }
  // The library lets only five connections wait.
  listen(listener, SOMAXCONN);
  on_listening(address);
  server.listen_after_bind();
  throw RunError("stopped listening on {}: {}", address.text(), std::strerror(errno));
}

}  // namespace shardtune::serve
