#pragma once

#include <cstdint>
#include <functional>

#include "comm/rendezvous.h"

// torchrun keeps the master port for a c10d store of its own. Anyone may write to that, so it carries nothing but the
// port at which rank 0 listens instead. Both throw PeerLost.
namespace shardtune::comm {

void publish_port(const Rendezvous& store, uint16_t port);

// Each call of the result gives the newest port, or 0 if there is none yet. It may be that of ranks that died while
// they met.
std::function<uint16_t()> follow_published_port(const Rendezvous& store);

}  // namespace shardtune::comm
