#pragma once

#include <optional>
#include <string>

#include "comm/admission.h"
#include "comm/silence.h"

namespace shardtune::launch {

// A connection between two launchers, which never blocks. Once they have admitted each other, each end learns the
// newest thing that the other has said, and that it is alive.
class HostLink {
 public:
  using Duration = comm::Duration;
  using Words = comm::ControlConnection::Frame;
  static Words words(std::string text);

  enum class End : uint8_t { kDialler, kListener };
  enum class State : uint8_t {
    kOpening,
    kOpen,
    kClosed,       // Or silent for too long.
    kNobodyThere,  // The host answered that nothing listens at the port.
    kTurnedAway,   // By either end. `objection` says why.
  };

  // Owns the socket. `port` is the listener's, and `credentials` must outlive this.
  HostLink(const comm::Credentials& credentials, int socket, End end, int port, Duration now);

  // Sends and receives what it can. Returns what the other end has said since, and stays open for that call.
  std::optional<std::string> work(Duration now, Duration longest_silence);

  // Does nothing unless it is open, and these are other words than the last.
  void say(const Words& words);
  void turn_away(const std::string& objection);

  State state() const { return state_; }
  bool has_ended() const { return state_ > State::kOpen; }
  const std::string& objection() const { return objection_; }
  const std::string& peer() const { return peer_; }  // Its address, to a listener.
  Duration made_at() const { return made_at_; }
  Duration heard_at() const { return heard_at_; }
  pollfd poll_request() const { return connection_.poll_request(); }

 private:
  void shake_hands(const comm::Message& message);

  const comm::Credentials& credentials_;
  comm::ControlConnection connection_;
  comm::Handshake handshake_;
  End end_;
  State state_ = State::kOpening;
  std::string peer_;
  std::string objection_;
  Words said_;
  Duration made_at_;
  Duration heard_at_;
  Duration beat_at_;
};

}  // namespace shardtune::launch
