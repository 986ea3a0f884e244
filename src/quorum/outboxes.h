#pragma once

#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <vector>

#include "comm/group.h"

namespace shardtune::quorum {

// The same group, in which members on one host pass large transfers through shared memory, at a fraction of a socket's
// cost. The memory outlives whoever made it, so a peer may die or freeze at any moment. Unlike direct copies this needs
// no right to read another process, which only a common launcher can arrange.
//
// Each exchange must have ended before the next begins.
class Outboxes final : public comm::Group {
 public:
  // The most memory that a member maps, if transfers of up to `round_bytes` / size() pass this way.
  static constexpr int64_t most_bytes(int64_t round_bytes) { return 2 * round_bytes * kSlots; }

  // Every member calls it at the same point, with a `name` that no other group has had. Pairs that cannot share memory
  // keep to `group`. After `ended`, waits for shared memory throw PeerLost, here and at the peers.
  Outboxes(comm::Group& group, const std::string& name, int64_t round_bytes, std::stop_token ended);

  int rank() const override { return group_.rank(); }
  int size() const override { return group_.size(); }
  comm::Event exchange(const std::function<comm::Exchange(int peer)>& with) override;

 private:
  // They are filled in turn. A peer that has begun one exchange has emptied the slot of the one before, so no
  // message needs a receipt.
  static constexpr int kSlots = 2;

  struct Peer {
    std::shared_ptr<std::byte[]> outbox;  // Null unless the pair shares memory.
    std::shared_ptr<std::byte[]> inbox;
    int slot = 0;
    std::optional<std::span<std::byte>> awaited;  // Where the inbox's slot goes.
  };

  comm::Exchange post(Peer& peer, comm::Exchange bytes) const;
  void collect(int place);
  void disconnect() const;

  comm::Group& group_;
  size_t slot_bytes_;
  std::vector<Peer> peers_;
  std::stop_token ended_;
  std::optional<std::stop_callback<std::function<void()>>> on_ended_;
};

}  // namespace shardtune::quorum
