#pragma once

#include <functional>
#include <span>
#include <string>

#include "comm/group.h"
#include "shard/sharded_store.h"

// How a rank heals the same rank of other replicas. Their shards are cut alike, and travel in tiles that do not
// depend on where each replica keeps them. `on_tile` is called after each.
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

}  // namespace shardtune::quorum
