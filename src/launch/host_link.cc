#include "launch/host_link.h"

#include <sys/socket.h>

#include <cerrno>

#include "comm/meeting.h"

namespace shardtune::launch {
namespace {

using MessageKind = comm::Message::Kind;

constexpr comm::Duration kBetweenBeats{200};
// Short, since TCP asks ever more rarely whether a link is back.
constexpr comm::Duration kTimeToOpen{2000};

bool was_refused(int socket) {
  int error = 0;
  socklen_t length = sizeof(error);
  return getsockopt(socket, SOL_SOCKET, SO_ERROR, &error, &length) == 0 && error == ECONNREFUSED;
}

bool has_hung_up(int socket) {
  pollfd request{.fd = socket, .events = POLLRDHUP};
  return poll(&request, 1, 0) > 0;
}

}  // namespace

HostLink::Words HostLink::words(std::string text) {
  return comm::ControlConnection::frame({.kind = MessageKind::kRollCall, .text = std::move(text)});
}

HostLink::HostLink(const comm::Credentials& credentials, int socket, End end, int port, Duration now)
    : credentials_(credentials),
      connection_(socket),
      handshake_(credentials, socket, std::to_string(port)),
      end_(end),
      made_at_(now),
      heard_at_(now),
      beat_at_(now) {
  if (end == End::kDialler) return;
  peer_ = comm::ends_of(socket).remote;
  connection_.send(handshake_.challenge());
}

std::optional<std::string> HostLink::work(Duration now, Duration longest_silence) {
  if (state_ == State::kOpening && was_refused(connection_.socket())) state_ = State::kNobodyThere;
  std::optional<std::string> news;
  while (!has_ended()) {
    std::optional<comm::Message> message = connection_.receive();
    if (!message) break;
    heard_at_ = now;
    if (state_ == State::kOpening) {
      shake_hands(*message);
    } else if (message->kind == MessageKind::kRollCall) {
      news = std::move(message->text);
    } else if (message->kind == MessageKind::kArrival) {
      turn_away(comm::kRestartsOnSomeHosts);
    } else if (message->kind == MessageKind::kRefusal) {
      state_ = State::kTurnedAway;
      objection_ = message->text;
    }
  }
  if (has_ended()) return std::nullopt;
  const bool is_overdue = state_ == State::kOpen ? now - heard_at_ > longest_silence : now - made_at_ > kTimeToOpen;
  if (!news && (is_overdue || !connection_.is_open())) state_ = State::kClosed;
  if (state_ == State::kOpen && now - beat_at_ >= kBetweenBeats) {
    connection_.send({.kind = MessageKind::kBeat});
    beat_at_ = now;
  }
  return news;
}

void HostLink::shake_hands(const comm::Message& message) {
  if (end_ == End::kDialler && message.kind == MessageKind::kChallenge)
    return connection_.send(handshake_.answer(message));
  const comm::Message reply = end_ == End::kListener ? handshake_.reply_to(message) : message;
  if (end_ == End::kListener ? reply.kind == MessageKind::kWelcome : handshake_.is_welcome(reply)) {
    state_ = State::kOpen;
  } else if (message.kind != MessageKind::kDenial && has_hung_up(connection_.socket())) {
    state_ = State::kClosed;  // The kernel no longer knows whose a closed socket was.
  } else {
    state_ = State::kTurnedAway;
    objection_ = credentials_.mismatch;
  }
  if (end_ == End::kListener) connection_.send(reply);
}

void HostLink::say(const Words& words) {
  if (state_ == State::kOpen && std::exchange(said_, words) != words) connection_.send(words);
}

void HostLink::turn_away(const std::string& objection) {
  connection_.send({.kind = MessageKind::kRefusal, .text = objection});
  state_ = State::kTurnedAway;
  objection_ = objection;
}

}  // namespace shardtune::launch
