#pragma once

#include <cstdint>
#include <string>

namespace shardtune::comm {

inline constexpr const char* kLoopback = "127.0.0.1";

// Where the ranks meet: a store that rank 0 serves, unless their launcher does.
struct Rendezvous {
  // Opens `listener` on the loopback interface, at `port` or, if that is 0, at a free one. Left to itself, c10d's store
  // would listen on every interface.
  void listen_on_loopback();

  std::string host = kLoopback;
  uint16_t port = 0;
  bool single_host = true;  // Then no rank listens beyond loopback.
  bool served_by_launcher = false;
  int listener = -1;
};

// The two ends of a connection to `host`, as numeric addresses. Sends nothing. Its InputError blames `setting`.
struct Route {
  std::string local;
  std::string remote;
};
Route route_to(const std::string& host, const char* setting = "--master-addr");

inline bool is_loopback(const std::string& address) { return address.starts_with("127.") || address == "::1"; }

}  // namespace shardtune::comm
