#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "ops/operands.h"

// Walks over the trees that a micro-batch's segments form: see Segment::parent.
namespace shardtune::ops {

inline bool has_branches(std::span<const Segment> segments) {
  return std::ranges::any_of(segments, &Segment::is_branch);
}

// The indices of a root and of all that grows from it. A sequence that shares nothing is a tree of one segment.
struct Tree {
  int64_t root = 0;
  int64_t end = 0;
};

// Also checks that the segments are as Segment says.
std::vector<Tree> trees_of(std::span<const Segment> segments);

// The first so many rows of a segment.
struct Ancestor {
  int64_t segment = 0;
  int64_t rows = 0;
};

// All that comes before a branch, from the root on.
std::vector<Ancestor> ancestors_of(std::span<const Segment> segments, const Segment& branch);

// The row that lies `age` tokens before a branch's first, from 1 on, or -1 if its text starts later than that.
int64_t row_before(std::span<const Segment> segments, const Segment& branch, int64_t age);

// The same trees with more segments, so that each branch follows all of its parent. They are in depth-first order,
// which is no longer that of their rows.
std::vector<Segment> cut_at_forks(std::span<const Segment> segments);

// All but the tuned kernels take whole sequences, for which they copy out the ancestors' rows. This is how many rows
// they hold at once, in a micro-batch of `tokens`. A GPU would wait for the launches if a small one took many turns.
constexpr int64_t most_unfolded_keys(int64_t tokens) { return std::clamp<int64_t>(8192, tokens, 4 * tokens); }
constexpr int64_t most_unfolded_to_convolve(int64_t tokens) { return 2 * tokens; }

}  // namespace shardtune::ops
