#pragma once

#include <functional>
#include <span>

#include "quorum/link.h"
#include "shard/sharded_store.h"

// How the ranks of one replica heal those of another. The state travels in tiles that do not depend on how either
// replica cuts it, or on where it keeps it. `on_tile` is called after each.
namespace shardtune::quorum {

using TileListener = std::function<void()>;

// `ranks` are all those of the store's replica.
ShardMap map_of(const shard::ShardedStore& store, int ranks);

// What a vector that belongs to `owned` holds for a tile of it. That may be words, more or fewer than the elements.
shard::Storage part_for(const shard::Storage& vector, const shard::OwnedShard& owned, shard::Range tile);

// Sends the plan's healers what they need from this rank, of the weights and the optimizer's state. Any thread may,
// with kernels of its own.
void send_state(const shard::ShardedStore& store, ops::Kernels& kernels, Link& link, const Plan& plan,
                const TileListener& on_tile);

// Returns the bytes received. A failure leaves the state part old and part new.
int64_t receive_state(shard::ShardedStore& store, ops::Kernels& kernels, Link& link, const Plan& plan,
                      const TileListener& on_tile);

}  // namespace shardtune::quorum
