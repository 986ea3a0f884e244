#include "quorum/routing.h"

#include <algorithm>
#include <array>

namespace shardtune::quorum {
namespace {

using Maps = std::span<const ShardMap* const>;
using Slots = std::vector<ShardMap::Slot>;  // Of the same elements, by map.

// Where one replica keeps a tile.
struct Spot {
  int rank_of(int copy) const { return copy * owners + owner; }

  ShardRange kept;
  int owner = 0;
  int owners = 1;
  int copies = 1;
};

using Tile = std::vector<Spot>;  // By map.

// Joins the parameters that are neighbours in every replica, so that small ones travel together.
std::vector<Slots> join_neighbours(Maps maps, int64_t unit) {
  std::vector<std::span<const ShardMap::Slot>> by_map;
  by_map.reserve(maps.size());
  for (const ShardMap* map : maps) by_map.push_back(map->slots_of(unit));
  const auto follows = [](const ShardMap::Slot& next, const ShardMap::Slot& run) {
    return next.shard == run.shard && next.offset == run.offset + run.count;
  };
  std::vector<Slots> runs;
  Slots next(maps.size());
  for (size_t parameter = 0; parameter < by_map.front().size(); ++parameter) {
    std::ranges::transform(by_map, next.begin(), [&](const auto& slots) { return slots[parameter]; });
    const auto run =
        std::ranges::find_if(runs, [&](const Slots& one) { return std::ranges::equal(next, one, follows); });
    if (run == runs.end()) {
      runs.push_back(next);
      continue;
    }
    for (ShardMap::Slot& slot : *run) slot.count += next.front().count;
  }
  return runs;
}

// The tile that begins `first` elements into a run.
Tile tile_at(Maps maps, const Slots& run, int64_t first, int64_t longest) {
  int64_t count = std::min(longest, run.front().count - first);
  for (const ShardMap::Slot& slot : run)
    count = std::min(count, slot.shard_elements - (slot.offset + first) % slot.shard_elements);
  Tile tile;
  tile.reserve(run.size());
  for (const ShardMap::Slot& slot : run) {
    const int64_t at = slot.offset + first;
    const auto owners = static_cast<int>(slot.owners);
    tile.push_back({{slot.shard, {at % slot.shard_elements, count}},
                    static_cast<int>(at / slot.shard_elements),
                    owners,
                    maps[tile.size()]->ranks / owners});
  }
  return tile;
}

std::vector<Tile> cut_into_tiles(Maps maps, int64_t unit, int64_t longest) {
  std::vector<Tile> tiles;
  for (const Slots& run : join_neighbours(maps, unit)) {
    for (int64_t first = 0; first < run.front().count; first += tiles.back().front().kept.range.count)
      tiles.push_back(tile_at(maps, run, first, longest));
  }
  // Shards that overlap form a chain, so in the order of the elements each rank would wait for all below it. In this
  // one, the ranks of the replica with the smallest shards all begin at once.
  std::ranges::stable_sort(tiles, {},
                           [](const Tile& tile) { return std::ranges::max(tile, {}, &Spot::owners).kept.range.first; });
  return tiles;
}

}  // namespace

std::vector<SumRoute> route_sum(Maps maps, int place, int rank, int64_t unit, int64_t longest) {
  std::vector<SumRoute> routes;
  for (const Tile& tile : cut_into_tiles(maps, unit, longest)) {
    const Spot& own = tile[place];
    if (rank % own.owners != own.owner) continue;
    const int copy = rank / own.owners;
    const int fewest = std::ranges::min(tile, {}, &Spot::copies).copies;
    SumRoute& route = routes.emplace_back(own.kept);
    if (copy + fewest < own.copies) route.to = own.rank_of(copy + fewest);
    if (copy >= fewest) {
      route.from = own.rank_of(copy - fewest);
      continue;
    }
    for (const Spot& spot : tile) route.party.push_back(spot.rank_of(copy));
  }
  return routes;
}

std::vector<HealRoute> route_heal(const ShardMap& source, const ShardMap& healer, int64_t unit, int64_t longest) {
  std::vector<HealRoute> routes;
  for (const Tile& tile : cut_into_tiles(std::array{&source, &healer}, unit, longest)) {
    const Spot& read = tile.front();
    const Spot& written = tile.back();
    for (int copy = 0; copy < written.copies; ++copy) {
      const int to = written.rank_of(copy);
      routes.push_back({read.rank_of(to / read.owners % read.copies), to, read.kept, written.kept});
    }
  }
  return routes;
}

}  // namespace shardtune::quorum
