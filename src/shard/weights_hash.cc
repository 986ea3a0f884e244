#include "shard/weights_hash.h"

#include <array>
#include <bit>
#include <ranges>

#include "base/quantity.h"
#include "base/random.h"
#include "shard/tree_sum.h"

namespace shardtune::shard {
namespace {

using ops::kBlockElements;

constexpr auto kHashKeys = [] {
  std::array<uint32_t, kBlockElements> keys{};
  for (size_t i = 0; i < keys.size(); ++i) keys[i] = static_cast<uint32_t>(RandomStream(0).bits(i));
  return keys;
}();

// UMAC's NH, which with one multiplication for two values keeps up with the memory.
uint64_t hash_block(const float* values) {
  const auto keyed = [&](int64_t i) -> uint64_t { return std::bit_cast<uint32_t>(values[i]) + kHashKeys[i]; };
  uint64_t sum = 0;
  for (int64_t i = 0; i < kBlockElements / 2; ++i) sum += keyed(i) * keyed(i + kBlockElements / 2);
  return sum;
}

// With the zeros that fill a parameter's last block.
uint64_t hash_piece(const Flat& flat, const Piece& piece, Transport& transport) {
  const unit::Parameter& parameter = flat.unit->parameters[piece.parameter];
  const RandomStream of_tensor = RandomStream(0).at(parameter.name);
  const Storage weights = flat.state.front().part({piece.offset, round_up(piece.count, kBlockElements)});
  uint64_t sum = 0;
  for_each_range(weights.size(), transport.tile.cols, [&](Range range) {
    const ops::Matrix values = weights.memory() ? range.of(weights.memory()) : transport.tile.col_range(0, range.count);
    if (!weights.memory()) weights.read(transport.model, range.first, values);
    const int64_t first = parameter.first_element() + piece.first + range.first;
    for (int64_t i = 0; i < range.count; i += kBlockElements)
      sum += of_tensor.at(first + i).bits(hash_block(values.row<float>(0) + i));
  });
  return sum;
}

}  // namespace

uint64_t hash_trained_weights(const Flats& flats, Transport& transport) {
  uint64_t whole = 0;
  uint64_t sharded = 0;
  for (const Flat& flat : flats | std::views::join) {
    if (!flat.layout.trained) continue;
    for (const Piece& piece : flat.layout.pieces_in(flat.owned))
      (flat.layout.owners == 1 ? whole : sharded) += hash_piece(flat, piece, transport);
  }
  tree_sum(transport.shard_group, std::span(&sharded, 1));
  return whole + sharded;
}

}  // namespace shardtune::shard
