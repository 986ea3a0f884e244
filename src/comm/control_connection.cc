#include "comm/control_connection.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>

namespace shardtune::comm {
namespace {

// Bounds what a stranger can make us hold.
constexpr size_t kLongestMessage = 1 << 20;

struct Header {
  Message::Kind kind;
  int32_t rank;
  int32_t count;
  int32_t size;
  uint32_t key_bytes;
  uint32_t text_bytes;

  size_t message_bytes() const { return sizeof(Header) + key_bytes + text_bytes; }
};

std::optional<Header> header_of(const std::string& bytes) {
  Header header{.kind = Message::Kind::kChallenge};
  if (bytes.size() < sizeof(header)) return std::nullopt;
  std::memcpy(&header, bytes.data(), sizeof(header));
  return header;
}

}  // namespace

ControlConnection::Frame ControlConnection::frame(const Message& message) {
  const Header header{message.kind,
                      message.rank,
                      message.count,
                      message.size,
                      static_cast<uint32_t>(message.key.size()),
                      static_cast<uint32_t>(message.text.size())};
  const std::string start(reinterpret_cast<const char*>(&header), sizeof(header));
  return std::make_shared<const std::string>(start + message.key + message.text);
}

ControlConnection::ControlConnection(int socket) : socket_(socket) {
  const int yes = 1;
  setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof(yes));
}

void ControlConnection::send(Frame frame) {
  if (!is_open_) return;
  outgoing_.push_back(std::move(frame));
  flush();
}

void ControlConnection::flush() {
  while (!outgoing_.empty()) {
    const std::string& bytes = *outgoing_.front();
    const ssize_t count = ::send(socket(), bytes.data() + sent_, bytes.size() - sent_, MSG_DONTWAIT | MSG_NOSIGNAL);
    // If the peer has gone, `receive` finds that out, after the peer's last words.
    if (count < 0) return;
    sent_ += count;
    if (sent_ < bytes.size()) continue;
    outgoing_.pop_front();
    sent_ = 0;
  }
}

std::optional<Message> ControlConnection::receive() {
  flush();
  while (is_open_) {
    if (std::optional<Message> message = take_message()) return message;
    if (!is_open_) break;
    std::array<char, 4096> bytes{};
    const ssize_t count = recv(socket(), bytes.data(), std::min(bytes.size(), missing_bytes()), MSG_DONTWAIT);
    if (count < 0 && errno == EAGAIN) break;
    if (count > 0) {
      incoming_.append(bytes.data(), count);
    } else {
      is_open_ = false;
    }
  }
  return std::nullopt;
}

size_t ControlConnection::missing_bytes() const {
  const std::optional<Header> header = header_of(incoming_);
  return (header ? header->message_bytes() : sizeof(Header)) - incoming_.size();
}

std::optional<Message> ControlConnection::take_message() {
  const std::optional<Header> found = header_of(incoming_);
  if (!found) return std::nullopt;
  const Header& header = *found;
  const size_t length = header.message_bytes();
  is_open_ =
      header.kind >= Message::Kind::kChallenge && header.kind <= Message::Kind::kRollCall && length <= kLongestMessage;
  if (!is_open_ || incoming_.size() < length) return std::nullopt;
  Message message{header.kind,
                  header.rank,
                  header.count,
                  header.size,
                  incoming_.substr(sizeof(header), header.key_bytes),
                  incoming_.substr(sizeof(header) + header.key_bytes, header.text_bytes)};
  incoming_.clear();
  return message;
}

pollfd ControlConnection::poll_request() const {
  pollfd request{.fd = is_open_ ? socket() : -1, .events = POLLIN};
  if (!outgoing_.empty()) request.events |= POLLOUT;
  return request;
}

}  // namespace shardtune::comm
