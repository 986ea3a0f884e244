#include "quorum/transfers.h"

#include <algorithm>

#include "hub/sha256.h"

namespace shardtune::quorum {
namespace {

// Part of the protocol, since both ends must cut alike.
constexpr int64_t kTileElements = 1 << 20;

// Calls body(home, first element, host memory for the tile) on all of the state.
template <typename Body>
void for_each_state_tile(const shard::ShardedStore& store, ops::Kernels& kernels, const Body& body) {
  const ops::Allocation memory = ops::allocate_host(kTileElements * sizeof(float));
  for (const shard::Home& home : store.kept_state(kernels)) {
    shard::for_each_range(home.size(), kTileElements, [&](shard::Range range) {
      body(home, range.first, ops::Matrix{memory.get(), home.type(), ops::Place::kHost, 1, range.count, range.count});
    });
  }
}

}  // namespace

std::string shard_boundaries(const shard::ShardedStore& store) {
  hub::Sha256 hash;
  for (const shard::OwnedShard& owned : store.owned_shards()) {
    hash.add(fmt::format("{} x {}:", owned.layout.owners, owned.layout.shard_elements));
    for (const shard::Piece& piece : owned.layout.parameters)
      hash.add(fmt::format("{} {} {},", piece.parameter, piece.offset, piece.count));
  }
  return hash.finish();
}

void send_state(const shard::ShardedStore& store, ops::Kernels& kernels, comm::Group& link,
                std::span<const int> healers, const TileListener& on_tile) {
  for_each_state_tile(store, kernels, [&](const shard::Home& home, int64_t first, const ops::Matrix& tile) {
    home.read(kernels, first, tile);
    const auto to_healers = [&](int peer) {
      return std::ranges::count(healers, peer) > 0 ? comm::Exchange{.send = tile.bytes()} : comm::Exchange{};
    };
    link.exchange(to_healers).wait();
    on_tile();
  });
}

int64_t receive_state(shard::ShardedStore& store, ops::Kernels& kernels, comm::Group& link, int source,
                      const TileListener& on_tile) {
  int64_t bytes = 0;
  for_each_state_tile(store, kernels, [&](const shard::Home& home, int64_t first, const ops::Matrix& tile) {
    link.exchange([&](int peer) { return peer == source ? comm::Exchange{.receive = tile.bytes()} : comm::Exchange{}; })
        .wait();
    home.write(kernels, first, tile);
    bytes += std::ssize(tile.bytes());
    on_tile();
  });
  return bytes;
}

GradientSum::Buffers::Buffers(int most_replicas, ops::DType wire_type, ops::Kernels& kernels, shard::Traffic& traffic)
    : replicas(most_replicas),
      arena(kernels),
      collectives({.bucket_elements = kTileElements, .reduce_type = wire_type}, kTileElements, replicas, kernels, arena,
                  traffic),
      staging(arena.matrix(1, kTileElements, ops::DType::kF32)) {}

GradientSum::GradientSum(shard::ShardedStore& store, ops::Kernels& kernels, ops::DType wire_type)
    : store_(store), kernels_(kernels), wire_type_(wire_type) {}

void GradientSum::run(comm::Group& link, float scale, const TileListener& on_tile) {
  if (link.size() == 1) return on_tile();
  if (!buffers_ || buffers_->replicas < link.size()) buffers_.emplace(link.size(), wire_type_, kernels_, traffic_);
  Buffers& buffers = *buffers_;
  // Whole buckets, so that none is left with a few elements.
  const int64_t length = std::min(kTileElements, buffers.collectives.bucket_share(link) * link.size());
  for (const shard::OwnedShard& owned : store_.owned_shards()) {
    const shard::Home& home = owned.grads;
    shard::for_each_range(owned.layout.shard_elements, length, [&](shard::Range range) {
      const ops::Matrix values = home.on_device() ? range.of(home.memory()) : buffers.staging.col_range(0, range.count);
      if (!home.on_device()) home.read(kernels_, range.first, values);
      buffers.collectives.all_reduce(link, values, scale);
      if (!home.on_device()) home.write(kernels_, range.first, values);
      on_tile();
    });
  }
}

}  // namespace shardtune::quorum
