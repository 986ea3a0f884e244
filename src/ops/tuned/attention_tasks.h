#pragma once

#include <algorithm>
#include <utility>

#include "base/quantity.h"
#include "ops/kernels.h"
#include "ops/tuned/scratch.h"

namespace shardtune::ops::tuned {

// Queries and keys meet in blocks of this many. A block of fp32 scores is 16 KiB, and so is a block of a head 64 wide.
constexpr int64_t kAttentionBlock = 64;
constexpr int64_t kBlockScores = kAttentionBlock * kAttentionBlock;

// The block matmuls have no remainder loops: operands are padded with zeros to these multiples.
constexpr int64_t kRowGroup = 4;
constexpr int64_t kColumnGroup = 16;

constexpr int64_t padded_width(int64_t head_dim) { return round_up(head_dim, kColumnGroup); }

// Whether `attend_to_cache` takes the segment. It leaves the others alone.
inline bool goes_on_by_one(const Attention& call, const Segment& segment) {
  return segment.queries == 1 && segment.keys > 1 && !segment.is_branch() && call.head_dim % kColumnGroup == 0;
}
void attend_to_cache(const Attention& call, Scratch& per_thread);

inline float* take(float*& scratch, int64_t floats) { return std::exchange(scratch, scratch + floats); }

}  // namespace shardtune::ops::tuned
