#pragma once

#include <cstdint>

#include "shard/transport.h"

namespace shardtune::shard {

// A checksum of the trained fp32 master weights, for telling whether two runs agree. It is the sum of a term for each
// block, made of its bits, its tensor's name and its place in that, so it is the same however the blocks are shared
// out. Every rank calls it between steps, with weights that the host can read, and gets the same.
uint64_t hash_trained_weights(const Flats& flats, Transport& transport);

}  // namespace shardtune::shard
