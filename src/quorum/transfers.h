#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "comm/group.h"
#include "shard/sharded_store.h"

// What a rank exchanges with the same rank of other replicas. Their shards are cut alike, and travel in tiles that do
// not depend on where each replica keeps them. `on_tile` is called after each.
namespace shardtune::quorum {

using TileListener = std::function<void()>;

// Tells apart stores whose shards are cut differently.
std::string shard_boundaries(const shard::ShardedStore& store);

// Sends the weights and the optimizer's state to `healers`. Any thread may, with kernels of its own.
void send_state(const shard::ShardedStore& store, ops::Kernels& kernels, comm::Group& link,
                std::span<const int> healers, const TileListener& on_tile);

// Returns the bytes received. A failure leaves the state part old and part new.
int64_t receive_state(shard::ShardedStore& store, ops::Kernels& kernels, comm::Group& link, int source,
                      const TileListener& on_tile);

// Sums the store's gradients over replicas, and leaves the same bits on each.
class GradientSum {
 public:
  // They travel as `wire_type`.
  GradientSum(shard::ShardedStore& store, ops::Kernels& kernels, ops::DType wire_type);

  void run(comm::Group& link, float scale, const TileListener& on_tile);

 private:
  // For up to `replicas`.
  struct Buffers {
    Buffers(int most_replicas, ops::DType wire_type, ops::Kernels& kernels, shard::Traffic& traffic);

    int replicas;
    ops::Arena arena;
    shard::Collectives collectives;
    ops::Matrix staging;
  };

  shard::ShardedStore& store_;
  ops::Kernels& kernels_;
  ops::DType wire_type_;
  shard::Traffic traffic_;
  std::optional<Buffers> buffers_;
};

}  // namespace shardtune::quorum
