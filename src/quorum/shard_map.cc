#include "quorum/shard_map.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <ranges>

#include "base/quantity.h"
#include "crypto/sha256.h"

namespace shardtune::quorum {

void ShardMap::add_unit(std::span<const shard::FlatLayout* const> layouts) {
  const int64_t unit = units();
  int64_t shard = unit == 0 ? 0 : std::ranges::max(slots_of(unit - 1), {}, &Slot::shard).shard + 1;
  std::map<int, Slot> by_parameter;
  for (const shard::FlatLayout* layout : layouts) {
    for (const shard::Piece& piece : layout->parameters) {
      by_parameter[piece.parameter] = {
          unit,        round_up(piece.count, ops::kBlockElements), shard, layout->owners, layout->shard_elements,
          piece.offset};
    }
    ++shard;
  }
  std::ranges::copy(by_parameter | std::views::values, std::back_inserter(slots));
}

std::span<const ShardMap::Slot> ShardMap::slots_of(int64_t unit) const {
  return std::ranges::equal_range(slots, unit, {}, &Slot::unit);
}

std::string ShardMap::digest_of_parameters() const {
  crypto::Sha256 hash;
  for (const Slot& slot : slots) hash.add(fmt::format("{} {},", slot.unit, slot.count));
  return hash.finish();
}

std::string ShardMap::digest() const {
  crypto::Sha256 hash;
  hash.add(fmt::format("{}:", ranks));
  for (const Slot& slot : slots)
    hash.add(fmt::format("{} {} {} {},", slot.shard, slot.owners, slot.shard_elements, slot.offset));
  return hash.finish();
}

}  // namespace shardtune::quorum
