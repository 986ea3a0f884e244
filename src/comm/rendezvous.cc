#include "comm/rendezvous.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <memory>

#include "base/error.h"

namespace shardtune::comm {
namespace {

std::string numeric(const sockaddr* address, socklen_t length) {
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(address, length, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

}  // namespace

void Rendezvous::listen_on_loopback() {
  listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  sockaddr_in address{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t length = sizeof(address);
  const int yes = 1;
  if (listener < 0 || setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof(yes)) != 0 ||
      bind(listener, generic, length) != 0 || listen(listener, SOMAXCONN) != 0 ||
      getsockname(listener, generic, &length) != 0) {
    throw RunError("cannot listen on {}:{} for the ranks: {}; choose another port with --master-port", kLoopback, port,
                   std::strerror(errno));
  }
  port = ntohs(address.sin_port);
}

Route route_to(const std::string& host, const char* setting) {
  const addrinfo hints{.ai_socktype = SOCK_DGRAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), "9", &hints, &found); error != 0) {
    throw InputError("cannot find the host \"{}\": {}; check {}", host, gai_strerror(error), setting);
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  for (; found != nullptr; found = found->ai_next) {
    // Connecting a datagram socket only chooses the interface.
    const int probe = socket(found->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    if (probe < 0) continue;
    sockaddr_storage local{};
    socklen_t length = sizeof(local);
    auto* generic = reinterpret_cast<sockaddr*>(&local);
    const bool routed =
        connect(probe, found->ai_addr, found->ai_addrlen) == 0 && getsockname(probe, generic, &length) == 0;
    close(probe);
    if (routed) return {numeric(generic, length), numeric(found->ai_addr, found->ai_addrlen)};
  }
  throw InputError("there is no route to the host \"{}\"; check {}", host, setting);
}

}  // namespace shardtune::comm
