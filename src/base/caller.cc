#include "base/caller.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <mutex>

#include "base/environment.h"
#include "base/error.h"
#include "base/json.h"

namespace shardtune {
namespace {

constexpr const char* kCallerVariable = "SHARDTUNE_CALLER";
constexpr int kCallerPollMs = 100;

// Sends what the socket takes of `unsent`, and adds what it has to `received`. False if its other end is closed.
bool move_bytes(int socket, std::string_view& unsent, std::string& received) {
  const auto must_wait = [] { return errno == EAGAIN || errno == EINTR; };
  if (!unsent.empty()) {
    const ssize_t sent = send(socket, unsent.data(), unsent.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0 && !must_wait()) return false;
    if (sent > 0) unsent.remove_prefix(sent);
  }
  std::array<char, 4096> bytes{};
  const ssize_t count = recv(socket, bytes.data(), bytes.size(), MSG_DONTWAIT);
  if (count > 0) received.append(bytes.data(), count);
  return count > 0 || (count < 0 && must_wait());
}

// Drops the whole lines that come before it.
std::optional<Json> take_reply(std::string& received, const std::string& id) {
  for (size_t end = received.find('\n'); end != std::string::npos; end = received.find('\n')) {
    const Json reply = Json::parse(received.substr(0, end), nullptr, /*allow_exceptions=*/false);
    received.erase(0, end + 1);
    if (reply.is_object() && reply.value("id", Json()) == id) return std::make_optional<Json>(reply);
  }
  return std::nullopt;
}

}  // namespace

Caller::Caller() {
  const std::optional<std::string> text = environment_variable(kCallerVariable);
  if (!text) return;
  try {
    const Json json = Json::parse(*text);
    socket_ = json.at("socket");
    watches_ = json.value("watches", false);
    for (const Json& metric : json.value("metrics", Json::array()))
      metrics_.push_back({metric.at("name"), metric.at("greater_is_better")});
    rewards_ = json.value("rewards", std::vector<std::string>());
  } catch (const Json::exception& error) {
    throw InputError("the environment variable {} is malformed: {}; unset it", kCallerVariable, json_error_text(error));
  }
  // The programs that this one starts are not to talk to it.
  if (fcntl(socket_, F_SETFD, FD_CLOEXEC) != 0)
    throw InputError("the environment variable {} names a socket that is not open; unset it", kCallerVariable);
  unsetenv(kCallerVariable);
}

const Caller& Caller::get() {
  static const Caller caller;
  return caller;
}

void Caller::end_with_it() {
  if (get().socket_ < 0) return;
  prctl(PR_SET_PDEATHSIG, SIGTERM);
  // It may have died already.
  if (pollfd state{.fd = get().socket_}; poll(&state, 1, 0) > 0) std::raise(SIGTERM);
}

std::optional<Json> Caller::ask(Json request, const std::function<bool()>& keeps_waiting) const {
  static std::mutex turn;
  const std::scoped_lock lock(turn);
  // A restarted rank must not take the reply that its predecessor was waiting for.
  static int64_t asked = 0;
  const std::string id = fmt::format("{}.{}", getpid(), ++asked);
  request["id"] = id;
  const std::string line = "\n" + request.dump(-1, ' ', false, Json::error_handler_t::replace) + "\n";
  std::string_view unsent = line;
  std::string received;
  while (move_bytes(socket_, unsent, received)) {
    if (std::optional<Json> reply = take_reply(received, id)) return reply;
    pollfd wanted{.fd = socket_, .events = static_cast<short>(unsent.empty() ? POLLIN : POLLIN | POLLOUT)};
    if (poll(&wanted, 1, kCallerPollMs) > 0 || keeps_waiting()) continue;
    send(socket_, "\n", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    return std::nullopt;
  }
  std::raise(SIGTERM);
  return std::nullopt;
}

}  // namespace shardtune
