#include "quorum/transfers.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "quorum/routing.h"
#include "quorum/tile.h"

namespace shardtune::quorum {
namespace {

// The state that one rank holds, a tile at a time in host memory.
class StateTiles {
 public:
  StateTiles(const shard::ShardedStore& store, ops::Kernels& kernels) : shards_(store.owned_shards()) {
    store.await_state(kernels);
  }

  // Calls body(its storage, memory for it) on each of the tile's vectors.
  template <typename Body>
  void for_each_vector(const ShardRange& tile, const Body& body) const {
    const shard::OwnedShard& owned = shards_[tile.shard];
    for (const shard::Storage& vector : owned.state) {
      const shard::Storage part = part_for(vector, owned, tile.range);
      body(part, ops::Matrix{memory_.get(), part.type(), ops::Place::kHost, 1, part.size(), part.size()});
    }
  }

 private:
  std::vector<shard::OwnedShard> shards_;
  ops::Allocation memory_ = ops::allocate_host(kTileBytes);
};

// Every rank has all of the carried values.
int carrier_for(int rank, const ShardMap& source) { return rank % source.ranks; }

void send_to(Link& link, std::span<const int> places, int rank, std::span<const std::byte> bytes) {
  const auto with = [&](Endpoint peer) {
    return peer.rank == rank && std::ranges::count(places, peer.place) > 0 ? comm::Exchange{.send = bytes}
                                                                           : comm::Exchange();
  };
  link.exchange(with).wait();
}

void receive_from(Link& link, Endpoint source, std::span<std::byte> bytes) {
  link.exchange([&](Endpoint peer) { return peer == source ? comm::Exchange{.receive = bytes} : comm::Exchange(); })
      .wait();
}

}  // namespace

ShardMap map_of(const shard::ShardedStore& store, int ranks) {
  ShardMap map{.ranks = ranks};
  const std::vector<shard::OwnedShard> shards = store.owned_shards();
  std::vector<const shard::FlatLayout*> layouts;
  for (size_t i = 0; i < shards.size(); ++i) {
    layouts.push_back(&shards[i].layout);
    if (i + 1 == shards.size() || &shards[i + 1].unit != &shards[i].unit) map.add_unit(std::exchange(layouts, {}));
  }
  return map;
}

shard::Storage part_for(const shard::Storage& vector, const shard::OwnedShard& owned, shard::Range tile) {
  const int64_t of_a_block = vector.size() / (owned.layout.shard_elements / ops::kBlockElements);
  return vector.part({tile.first / ops::kBlockElements * of_a_block, tile.count / ops::kBlockElements * of_a_block});
}

// Healers that cut alike are served at once. Every rank goes by unit and then by those groups, which keeps the tiles of
// all heals in one order.
void send_state(const shard::ShardedStore& store, ops::Kernels& kernels, Link& link, const Plan& plan,
                const TileListener& on_tile) {
  const Endpoint own = link.own();
  const ShardMap& map = *link.maps()[own.place];
  std::map<std::string, std::vector<int>> groups;
  for (const int healer : plan.healers) groups[plan.members[healer].map].push_back(healer);
  const auto served_among = [&](std::vector<int> healers, int rank) {
    std::erase_if(healers, [&](int healer) { return plan.source_for(healer, rank) != own.place; });
    return healers;
  };
  const StateTiles tiles(store, kernels);
  for (int64_t unit = 0; unit < map.units(); ++unit) {
    for (const std::vector<int>& group : groups | std::views::values) {
      for (const HealRoute& route : route_heal(map, *link.maps()[group.front()], unit, kTileElements)) {
        const std::vector<int> healers = route.from == own.rank ? served_among(group, route.to) : std::vector<int>();
        if (healers.empty()) continue;
        tiles.for_each_vector(route.read, [&](const shard::Storage& storage, const ops::Matrix& values) {
          storage.read(kernels, 0, values);
          send_to(link, healers, route.to, values.bytes());
          on_tile();
        });
      }
    }
  }
  for (const std::vector<int>& group : groups | std::views::values) {
    for (int rank = 0; rank < link.maps()[group.front()]->ranks; ++rank) {
      if (carrier_for(rank, map) == own.rank)
        send_to(link, served_among(group, rank), rank, std::as_bytes(store.carried()));
    }
  }
}

int64_t receive_state(shard::ShardedStore& store, ops::Kernels& kernels, Link& link, const Plan& plan,
                      const TileListener& on_tile) {
  const Endpoint own = link.own();
  const int source = plan.source_for(own.place, own.rank);
  const ShardMap& theirs = *link.maps()[source];
  const StateTiles tiles(store, kernels);
  int64_t bytes = 0;
  for (int64_t unit = 0; unit < theirs.units(); ++unit) {
    for (const HealRoute& route : route_heal(theirs, *link.maps()[own.place], unit, kTileElements)) {
      if (route.to != own.rank) continue;
      tiles.for_each_vector(route.written, [&](const shard::Storage& storage, const ops::Matrix& values) {
        receive_from(link, {source, route.from}, values.bytes());
        storage.write(kernels, 0, values);
        bytes += std::ssize(values.bytes());
        on_tile();
      });
    }
  }
  // They arrive in their place, and so may have changed even if the transfer fails.
  on_tile();
  const std::span<std::byte> carried = std::as_writable_bytes(store.carried());
  receive_from(link, {source, carrier_for(own.rank, theirs)}, carried);
  return bytes + std::ssize(carried);
}

}  // namespace shardtune::quorum
