#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "shard/layout.h"

namespace shardtune::quorum {

// Where the ranks of one replica keep the gradient and the state of each trained parameter. The replicas of a job have
// the same parameters, so their maps have the same slots, in other places.
struct ShardMap {
  // One parameter in its flat buffer. Rank r has shard r % owners of that buffer.
  struct Slot {
    int64_t unit = 0;   // Counts those that have trained parameters.
    int64_t count = 0;  // With the zeros that fill its last block.
    int64_t shard = 0;  // Among ShardedStore::owned_shards.
    int64_t owners = 1;
    int64_t shard_elements = 0;
    int64_t offset = 0;  // In the whole buffer.
  };

  // `layouts` are those of the next unit's trained buffers.
  void add_unit(std::span<const shard::FlatLayout* const> layouts);

  int64_t units() const { return slots.empty() ? 0 : slots.back().unit + 1; }
  std::span<const Slot> slots_of(int64_t unit) const;

  // The first is the same for replicas that train the same parameters, and the second if they also cut them alike.
  std::string digest_of_parameters() const;
  std::string digest() const;

  int ranks = 1;
  std::vector<Slot> slots;  // By unit, and then by parameter.
};

}  // namespace shardtune::quorum
