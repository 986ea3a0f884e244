#include "shadow/channel.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstring>

#include "base/json.h"
#include "comm/admission.h"
#include "comm/rendezvous.h"
#include "quorum/secret.h"

namespace shardtune::shadow {
namespace {

// Silence is counted in these, so that a suspension of the whole job counts as one.
constexpr comm::Duration kWaitSlice{100};
constexpr comm::Duration kTimeToProve{5000};
constexpr int64_t kLongestJson = int64_t{1} << 30;
constexpr const char* kPlace = "a keeper";

// What a keeper sends starts with one of these.
constexpr std::byte kPulse{0};
constexpr std::byte kReply{1};

template <typename T>
std::span<const std::byte> bytes_in(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

template <typename T>
std::span<std::byte> room_in(T& value) {
  return std::as_writable_bytes(std::span(&value, 1));
}

// Calls bind or connect.
int at_name(int (*call)(int, const sockaddr*, socklen_t), int socket, const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX};
  const size_t length = name.copy(address.sun_path + 1, sizeof(address.sun_path) - 1);
  return call(socket, reinterpret_cast<const sockaddr*>(&address), offsetof(sockaddr_un, sun_path) + 1 + length);
}

comm::Credentials credentials_for(const std::string& token) {
  const quorum::Secret secret(token);
  return {.prove = [secret](std::string_view claim) { return secret.prove(claim); },
          .accepts = [secret](int /*socket*/, std::string_view claim,
                              std::string_view proof) { return secret.accepts(claim, proof); }};
}

comm::Message next_message(comm::ControlConnection& connection, const Patience& patience) {
  comm::AwakeClock clock(kWaitSlice);
  while (connection.is_open() && clock.read() < patience.longest_silence) {
    if (std::optional<comm::Message> message = connection.receive()) return *std::move(message);
    if (patience.is_cancelled != nullptr && *patience.is_cancelled) break;
    pollfd request = connection.poll_request();
    poll(&request, 1, static_cast<int>(kWaitSlice.count()));
  }
  throw ChannelLost("it cannot be reached");
}

}  // namespace

comm::Descriptor listen_at_name(const std::string& name) {
  comm::Descriptor listener(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (listener.is_open() && at_name(bind, listener.get(), name) == 0 && listen(listener.get(), SOMAXCONN) == 0)
    return listener;
  if (errno == EADDRINUSE) return comm::Descriptor();
  throw RunError("cannot open a socket for the keeper of the shadows: {}; set fault_tolerance.shadow=false",
                 std::strerror(errno));
}

pid_t own_process_at(int socket) {
  ucred peer{};
  socklen_t length = sizeof(peer);
  return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 && peer.uid == geteuid() ? peer.pid : 0;
}

Channel Channel::dial(const std::string& name, const Patience& patience) {
  Channel channel(comm::Descriptor(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)), patience);
  // Another rank may have bound the name, and be about to listen.
  for (int tries = 1; at_name(connect, channel.socket(), name) != 0; ++tries) {
    if (tries == 3) throw ChannelLost("it cannot be reached: {}", std::strerror(errno));
    poll(nullptr, 0, static_cast<int>(kWaitSlice.count()));
  }
  if (own_process_at(channel.socket()) == 0) throw ChannelLost("another user has its socket");
  return channel;
}

Channel Channel::dial(const comm::Address& address, const std::string& token, const Patience& patience) {
  const int dialled = comm::dial(address.host, address.port);
  if (dialled < 0) throw ChannelLost("it cannot be reached at {}", address.text());
  comm::ControlConnection connection(dialled);
  const comm::Credentials credentials = credentials_for(token);
  comm::Handshake handshake(credentials, dialled, kPlace);
  connection.send(handshake.answer(next_message(connection, patience)));
  if (!handshake.is_welcome(next_message(connection, patience)))
    throw ChannelLost("what listens at {} is not this run's", address.text());
  return {connection.release(), patience};
}

Channel Channel::admit(comm::Descriptor socket, const std::string& token) {
  comm::ControlConnection connection(socket.release());
  const comm::Credentials credentials = credentials_for(token);
  const comm::Handshake handshake(credentials, connection.socket(), kPlace);
  connection.send(handshake.challenge());
  const comm::Message verdict = handshake.reply_to(next_message(connection, {kTimeToProve}));
  connection.send(verdict);
  if (verdict.kind != comm::Message::Kind::kWelcome) throw ChannelLost("a stranger called");
  return {connection.release(), {}};
}

Channel::Channel(comm::Descriptor socket, const Patience& patience) : socket_(std::move(socket)), patience_(patience) {
  fcntl(socket_.get(), F_SETFL, 0);
  int family = 0;
  socklen_t length = sizeof(family);
  getsockopt(socket_.get(), SOL_SOCKET, SO_DOMAIN, &family, &length);
  // TCP finds a size by itself.
  constexpr int kBufferBytes = 1 << 20;
  if (family == AF_UNIX) setsockopt(socket_.get(), SOL_SOCKET, SO_SNDBUF, &kBufferBytes, sizeof(kBufferBytes));
  if (patience.longest_silence == comm::Duration::max()) return;
  const timeval slice{.tv_usec = std::chrono::microseconds(kWaitSlice).count()};
  for (const int option : {SO_RCVTIMEO, SO_SNDTIMEO})
    setsockopt(socket_.get(), SOL_SOCKET, option, &slice, sizeof(slice));
}

void Channel::check_cancelled() const {
  if (patience_.is_cancelled != nullptr && *patience_.is_cancelled) throw ChannelLost("a rank was lost");
}

// After a call that has failed.
void Channel::note_silence(comm::Duration& silence) const {
  if (errno == EINTR) return;
  if (errno != EAGAIN) throw ChannelLost("it has ended");
  silence += kWaitSlice;
  if (silence >= patience_.longest_silence)
    throw ChannelLost("it was silent for {:g}s", std::chrono::duration<double>(silence).count());
}

void Channel::send(std::span<const std::byte> bytes) {
  for (comm::Duration silence{}; !bytes.empty();) {
    check_cancelled();
    if (const ssize_t count = ::send(socket(), bytes.data(), bytes.size(), MSG_NOSIGNAL); count > 0) {
      bytes = bytes.subspan(count);
      silence = {};
      continue;
    }
    note_silence(silence);
    // Only a rank's sends time out, and no reply is due to it yet.
    std::array<std::byte, 256> pulses{};
    if (silence.count() > 0 && recv(socket(), pulses.data(), pulses.size(), MSG_DONTWAIT) > 0) silence = {};
  }
}

void Channel::receive(std::span<std::byte> bytes) {
  for (comm::Duration silence{}; !bytes.empty();) {
    check_cancelled();
    const ssize_t count = recv(socket(), bytes.data(), bytes.size(), MSG_WAITALL);
    if (count == 0) throw ChannelLost("it has ended");
    if (count < 0) {
      note_silence(silence);
      continue;
    }
    bytes = bytes.subspan(count);
    silence = {};
  }
}

void Channel::await_reply() {
  for (std::byte first = kPulse; first != kReply;) receive(room_in(first));
}

Json Channel::ask(Request request, const Json& details) {
  const std::string text = details.dump();
  send(bytes_in(Header{request, {0, std::ssize(text)}}));
  send(std::as_bytes(std::span(text)));
  await_reply();
  int64_t length = 0;
  receive(room_in(length));
  Json answer = receive_json(length);
  if (answer.contains("error")) throw ChannelLost("{}", answer["error"].get<std::string>());
  return answer;
}

void Channel::write(int64_t place, std::span<const std::byte> bytes) {
  send(bytes_in(Header{Request::kWrite, {place, std::ssize(bytes)}}));
  send(bytes);
}

void Channel::read(int64_t place, std::span<std::byte> bytes) {
  send(bytes_in(Header{Request::kRead, {place, std::ssize(bytes)}}));
  await_reply();
  receive(bytes);
}

Channel::Header Channel::next_request() {
  Header header{Request::kHello};
  receive(room_in(header));
  return header;
}

Json Channel::receive_json(int64_t bytes) {
  if (bytes < 0 || bytes > kLongestJson) throw ChannelLost("it speaks another protocol");
  std::string text(bytes, '\0');
  receive(std::as_writable_bytes(std::span(text)));
  Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (json.is_discarded()) throw ChannelLost("it speaks another protocol");
  return json;
}

void Channel::reply(const Json& answer) {
  const std::string text = answer.dump(-1, ' ', false, Json::error_handler_t::replace);
  const int64_t length = std::ssize(text);
  reply_with_bytes(bytes_in(length));
  send(std::as_bytes(std::span(text)));
}

void Channel::reply_with_bytes(std::span<const std::byte> bytes) {
  send(bytes_in(kReply));
  send(bytes);
}

void Channel::pulse() {
  const auto now = std::chrono::steady_clock::now();
  if (now - last_pulse_ < kWaitSlice) return;
  last_pulse_ = now;
  ::send(socket(), &kPulse, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
}

}  // namespace shardtune::shadow
