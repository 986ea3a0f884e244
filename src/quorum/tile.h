#pragma once

#include <cstdint>

#include "quorum/outboxes.h"

namespace shardtune::quorum {

// The values that replicas exchange at once. Part of the protocol, since both ends must cut alike.
inline constexpr int64_t kTileElements = 1 << 20;
inline constexpr int64_t kTileBytes = kTileElements * sizeof(float);

// The most host memory that being a replica adds to a rank: a tile to heal with, one to sum in, one for gradients that
// are offloaded, and the outboxes.
constexpr int64_t buffer_bytes(bool offloads) {
  return (offloads ? 3 : 2) * kTileBytes + Outboxes::most_bytes(kTileBytes);
}

// On a GPU the tiles to sum in lie there, and the host has the copies that travel.
inline constexpr int64_t kDeviceBufferBytes = 2 * kTileBytes;

}  // namespace shardtune::quorum
