#pragma once

#include <poll.h>

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>

#include "comm/descriptor.h"

namespace shardtune::comm {

// What two ranks say to each other beside their transfers.
struct Message {
  enum class Kind : uint32_t {
    // Admission. `key` is a nonce, and `text` a proof.
    kChallenge = 0x31445453,  // The first bytes on the wire, which no other protocol begins with.
    kAnswer,
    kWelcome,
    kDenial,
    // The meeting.
    kArrival,    // Of `rank`, for `count` of `size` ranks. `key` is its host and contact, and `text` its refusal.
    kRefusal,    // `text` says what the user must correct.
    kStart,      // `key` is rank 0's host and the run's token, and `text` has a line for each contact.
    kComeAgain,  // Not all are here yet.
    // The run.
    kBeat,     // `count` grows while any rank makes progress.
    kLoss,     // `text` names who is missing.
    kFailure,  // `text` is a rank's error.
    // Between launchers.
    kRollCall,  // `text` is a standing or a decision (launch/roll.h).
  };

  Kind kind = Kind::kBeat;
  int32_t rank = 0;
  int32_t count = 0;
  int32_t size = 0;
  std::string key;
  std::string text;
};

// A TCP connection that carries messages, and never blocks.
class ControlConnection {
 public:
  // A message as it travels. One that goes to many ranks is kept once.
  using Frame = std::shared_ptr<const std::string>;
  static Frame frame(const Message& message);

  // Owns the socket, which may still be connecting.
  explicit ControlConnection(int socket);

  // What the socket does not take at once leaves with a later call of these or of `receive`.
  void send(const Message& message) { send(frame(message)); }
  void send(Frame frame);

  // The next message, if all of it has come.
  std::optional<Message> receive();

  // False once `receive` has met the end, or bytes that are no message.
  bool is_open() const { return is_open_; }

  // For another protocol, of which `receive` has read nothing.
  Descriptor release() { return std::move(socket_); }

  int socket() const { return socket_.get(); }
  pollfd poll_request() const;

 private:
  void flush();
  size_t missing_bytes() const;
  std::optional<Message> take_message();

  Descriptor socket_;
  bool is_open_ = true;
  std::deque<Frame> outgoing_;
  size_t sent_ = 0;  // Of the first of those.
  std::string incoming_;
};

}  // namespace shardtune::comm
