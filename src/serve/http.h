#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/coded_error.h"
#include "base/file.h"
#include "base/json_fwd.h"
#include "comm/address.h"

// Requests, answers and the server. cpp-httplib carries and routes them, but its header is slow to compile, so only
// http_server.cc includes it.
namespace shardtune::serve {

enum class Status : uint16_t {
  kOk = 200,
  kBadInput = 400,
  kNeedsToken = 401,
  kForbidden = 403,
  kNotFound = 404,
  kWrongMethod = 405,
  kWrongState = 409,
  kTooLarge = 413,
  kFailure = 500,
};

// Any InputError is a refusal too, with kBadInput.
class Refusal : public std::runtime_error {
 public:
  Refusal(Status status, const std::string& message, std::string field = "", ErrorCode code = {})
      : std::runtime_error(message), status_(status), field_(std::move(field)), code_(std::move(code)) {}

  Status status() const { return status_; }
  const std::string& field() const { return field_; }
  const ErrorCode& code() const { return code_; }

 private:
  Status status_;
  std::string field_;
  ErrorCode code_;
};

// Takes the next bytes, and tells whether anyone still reads them.
using Sink = std::function<bool(std::string_view)>;
using Abandoned = std::function<bool()>;

struct Request {
  std::string header(const std::string& lower_case_name) const;
  std::optional<int64_t> number(const std::string& parameter, int64_t lowest, int64_t highest) const;

  // Only one of these two may be called, once. A body that is empty is an empty object.
  Json json() const;
  void read_body(int64_t most_bytes, std::string_view advice, const std::function<void(std::string_view)>& take) const;

  std::string method;
  std::string path;
  std::map<std::string, std::string> query;
  std::map<std::string, std::string> headers;
  std::map<std::string, std::string> path_params;  // By their names in the route.
  bool is_from_owner = false;                      // From a process of this user on this host.
  std::function<bool(const Sink&)> receive;        // False if the body broke off.
  Abandoned is_abandoned;
};

struct Response {
  static Response of(const Json& value);
  static Response of(const Refusal& refusal);

  // Has the browser save it under this name.
  Response saved_as(std::string_view name) &&;

  Status status = Status::kOk;
  std::string type = "application/json";
  std::vector<std::pair<std::string, std::string>> headers;
  // One of these three:
  std::string body;
  fs::path file;
  std::function<void(const Sink&)> stream;
};

using Handler = std::function<Response(const Request&)>;

// Bytes that are not UTF-8 are replaced.
std::string to_text(const Json& value);

// With a dash for each character that a header, a browser or a shell might take otherwise.
std::string plain_file_name(std::string_view name);

bool is_every_address(const comm::Address& address);

// At which this host reaches a server that listens on `address`.
std::string url_of(comm::Address address);

class Server {
 public:
  // Stands between every request and its handler, which for a wrong path or method throws the Refusal. It is called
  // from many threads, and must not throw.
  using Middleware = std::function<Response(const Request&, const Handler&)>;

  // `subject` opens the refusal of an unknown path, as in "the studio" has nothing at /x.
  Server(std::string subject, Middleware middleware);
  ~Server();

  // A part of `path` that begins with a colon, as in /api/runs/:run, matches any. A path without one is
  // a regular expression, but for its dots. GET covers HEAD.
  void route(const std::string& method, const std::string& path, Handler handler);

  // No more than about `most_body_bytes` of a request are ever read.
  [[noreturn]] void serve(comm::Address address, int64_t most_body_bytes,
                          const std::function<void(const comm::Address&)>& on_listening);

 private:
  struct Library;

  void add(std::string_view method, const std::string& pattern, Handler handler);
  void refuse_what_has_no_route();

  std::string subject_;
  Middleware middleware_;
  std::map<std::string, std::vector<std::string>> methods_;  // By pattern.
  std::unique_ptr<Library> library_;
};

}  // namespace shardtune::serve
