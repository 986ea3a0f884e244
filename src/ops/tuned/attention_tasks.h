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

// The start of the first block of keys that a query at `position` sees.
inline int64_t first_seen_block(const Attention& call, int64_t position) {
  return call.window == 0 ? 0 : std::max<int64_t>(position - call.window + 1, 0) / kAttentionBlock * kAttentionBlock;
}

// Whether `attend_to_cache` takes the segment. It leaves the others alone.
inline bool goes_on_by_one(const Attention& call, const Segment& segment) {
  return segment.queries == 1 && segment.keys > 1 && call.head_dim % kColumnGroup == 0;
}
void attend_to_cache(const Attention& call, Scratch& per_thread);

// One query head of one segment, which is what a thread takes at a time.
struct HeadTask {
  HeadTask(const Attention& call, int64_t task)
      : segment(call.segments[task / call.log_sum_exp.cols]),
        head(task % call.log_sum_exp.cols),
        key_head(head / (call.query.cols / call.key.cols)),
        head_dim(call.head_dim) {}

  static int64_t count(const Attention& call) { return std::ssize(call.segments) * call.log_sum_exp.cols; }

  Matrix queries_of(const Matrix& all, int64_t first, int64_t rows) const {
    return all.row_range(segment.first_query + first, rows).col_range(head * head_dim, head_dim);
  }
  Matrix keys_of(const Matrix& all) const {
    return all.row_range(segment.first_key, segment.keys).col_range(key_head * head_dim, head_dim);
  }

  Segment segment;
  int64_t head;
  int64_t key_head;
  int64_t head_dim;
};

// Cuts a thread's scratch memory into `per_key` arrays with a row for each key, `per_query` with one for each query
// of a block, and `scores` blocks of scores.
struct ScratchPlan {
  ScratchPlan(const Attention& call, int64_t per_key, int64_t per_query, int64_t scores) {
    int64_t longest = 0;
    for (const Segment& segment : call.segments) longest = std::max(longest, segment.keys);
    key_floats = round_up(longest, kRowGroup) * padded_width(call.head_dim);
    query_floats = kAttentionBlock * padded_width(call.head_dim);
    floats = per_key * key_floats + per_query * query_floats + scores * kBlockScores;
  }

  int64_t key_floats;
  int64_t query_floats;
  int64_t floats;
};

inline float* take(float*& scratch, int64_t floats) { return std::exchange(scratch, scratch + floats); }

}  // namespace shardtune::ops::tuned
