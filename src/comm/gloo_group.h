#pragma once

#include <memory>

#include "comm/group.h"
#include "comm/rendezvous.h"

namespace shardtune::comm {

// Joins the other ranks through c10d's TCPStore and Gloo.
std::unique_ptr<Group> connect_gloo(const Rendezvous& rendezvous, int rank, int size);

}  // namespace shardtune::comm
