#pragma once

#include <cstdint>
#include <memory>

#include "comm/group.h"

namespace shardtune::comm {

// Where the ranks of one host meet: a listening socket on the loopback interface, opened before they start so that no
// other program can take its port. Left to itself, c10d's store would listen on every interface.
struct Rendezvous {
  static Rendezvous on_loopback();

  int listener = -1;
  uint16_t port = 0;
};

// Joins the other ranks through c10d's TCPStore and Gloo. Rank 0 takes over the listener.
std::unique_ptr<Group> connect_gloo(const Rendezvous& rendezvous, int rank, int size);

}  // namespace shardtune::comm
