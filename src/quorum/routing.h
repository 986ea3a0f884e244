#pragma once

#include <optional>
#include <span>
#include <vector>

#include "quorum/shard_map.h"

// Which rank sends which elements to which, between replicas that may cut their parameters in any way. These are pure
// functions of the replicas' maps, and part of the protocol.
//
// A unit is cut into *tiles*, each of which lies in one piece within one shard of every replica. All ranks take their
// tiles in one order, so none waits for a rank that waits for it. Between replicas that cut alike, a rank deals only
// with the same rank of the others.
namespace shardtune::quorum {

// Whole blocks of one of a rank's owned shards.
struct ShardRange {
  int64_t shard = 0;
  shard::Range range;
};

// One rank's part in the sum of a tile. A replica may hold several copies of it, all with the same values. As many
// copies as every replica has each join an all-reduce, and the sum is passed down a chain to the rest.
struct SumRoute {
  ShardRange tile;
  std::vector<int> party;   // The rank of each replica, by place, with which it all-reduces. Or else none,
  std::optional<int> from;  // and the sum comes from this rank of its own replica.
  std::optional<int> to;    // The rank of its own replica to which it then passes the sum.
};

// For `rank` of the replica whose map is maps[place]. A tile has at most `longest` elements, which are whole blocks.
std::vector<SumRoute> route_sum(std::span<const ShardMap* const> maps, int place, int rank, int64_t unit,
                                int64_t longest);

// A tile on its way from a rank of the source to a rank of the healer.
struct HealRoute {
  int from = 0;
  int to = 0;
  ShardRange read;
  ShardRange written;
};

// All that every rank of `healer` needs of a unit.
std::vector<HealRoute> route_heal(const ShardMap& source, const ShardMap& healer, int64_t unit, int64_t longest);

}  // namespace shardtune::quorum
