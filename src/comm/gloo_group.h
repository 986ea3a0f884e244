#pragma once

#include <functional>
#include <memory>
#include <stop_token>
#include <string>

#include "comm/group.h"
#include "comm/rendezvous.h"

namespace shardtune::comm {

class ConnectionLost : public PeerLost {
 public:
  ConnectionLost(int rank, std::string_view cause)
      : PeerLost("lost the connection to rank {}: {}", rank, cause), peer(rank) {}

  int peer;
};

// Its transfers wait for as long as a peer takes, so someone else must judge whether that peer is alive.
class AbandonableGroup : public Group {
 public:
  // Closes the connections. Every transfer, under way or later, then throws PeerLost with `reason`, and leaves its
  // buffers alone. Any thread may call it.
  virtual void abandon(const std::string& reason) = 0;

  // Waits, on any thread and beside the transfers, until the connection to `peer` ends. False if stopped before that.
  virtual bool await_loss(int peer, const std::stop_token& stop) = 0;
};

// Joins the other ranks through c10d's TCPStore and Gloo.
std::unique_ptr<AbandonableGroup> connect_gloo(const Rendezvous& rendezvous, int rank, int size);

// How ranks that have no store learn each other's ports. Either function throws to give up.
struct Noticeboard {
  std::function<void(const std::string& key, const std::string& value)> post;  // To every other rank.
  std::function<std::string(const std::string& key)> read;                     // Waits for it. Asked once for each key.
};

// Joins ranks that all call it at about the same moment. Throws PeerLost, at worst after many seconds.
std::unique_ptr<AbandonableGroup> connect_gloo(Noticeboard board, const std::string& own_address, int rank, int size);

}  // namespace shardtune::comm
