#pragma once

#include <limits>
#include <vector>

#include "ops/trees.h"
#include "ops/tuned/attention_tasks.h"

// How attention's work is cut up. A branch reads its ancestors' keys where they are packed already.
namespace shardtune::ops::tuned {

// All but those of its ancestors.
inline int64_t own_keys(const Segment& segment) { return segment.is_branch() ? segment.queries : segment.keys; }

// Up to kAttentionBlock keys of one segment.
struct KeyBlock {
  // How many rows a matmul takes for the queries at the positions from `first` to `end`, which is 0 if they see none.
  int64_t depth_for(const Attention& call, int64_t first, int64_t end) const {
    if (position >= end || (call.window > 0 && position + count + call.window <= first + 1)) return 0;
    return round_up(std::min(count, end - position), kRowGroup);
  }

  int64_t row;  // Among its tree's packed keys.
  int64_t position;
  int64_t count;
};

// A thread packs all the keys of a tree once, with each segment's padded to whole groups of rows.
struct PackedTrees {
  explicit PackedTrees(std::span<const Segment> segments) : trees(trees_of(segments)), first_rows{0} {
    for (const Segment& segment : segments)
      first_rows.push_back(first_rows.back() + round_up(own_keys(segment), kRowGroup));
    for (const Tree& tree : trees) {
      for (int64_t index = tree.root; index < tree.end; ++index) {
        std::vector<Ancestor> path = ancestors_of(segments, segments[index]);
        path.push_back({index, own_keys(segments[index])});
        std::vector<KeyBlock>& seen = blocks.emplace_back();
        for (int64_t position = 0; const auto [segment, rows] : path) {
          for (int64_t key = 0; key < rows; key += kAttentionBlock)
            seen.push_back({row_in(tree, segment) + key, position + key, std::min(kAttentionBlock, rows - key)});
          position += rows;
        }
      }
    }
  }

  int64_t rows_of(const Tree& tree) const { return first_rows[tree.end] - first_rows[tree.root]; }
  int64_t row_in(const Tree& tree, int64_t segment) const { return first_rows[segment] - first_rows[tree.root]; }

  std::vector<Tree> trees;
  std::vector<int64_t> first_rows;            // Of each segment as if all trees lay end to end, and then the end.
  std::vector<std::vector<KeyBlock>> blocks;  // What each segment sees, in the order of its text.
};

// One query head of one tree, which is what a thread takes at a time.
struct HeadTask {
  HeadTask(const Attention& call, const PackedTrees& all, int64_t task)
      : packed(all),
        tree(all.trees[task / call.log_sum_exp.cols]),
        head(task % call.log_sum_exp.cols),
        key_head(head / (call.query.cols / call.key.cols)),
        head_dim(call.head_dim) {}

  static int64_t count(const Attention& call, const PackedTrees& all) {
    return std::ssize(all.trees) * call.log_sum_exp.cols;
  }

  Matrix queries_of(const Matrix& all, int64_t first_row, int64_t rows) const {
    return all.row_range(first_row, rows).col_range(head * head_dim, head_dim);
  }
  Matrix keys_of(const Matrix& all, const Segment& segment) const {
    return all.row_range(segment.first_key, own_keys(segment)).col_range(key_head * head_dim, head_dim);
  }

  const PackedTrees& packed;
  Tree tree;
  int64_t head;
  int64_t key_head;
  int64_t head_dim;
};

// Up to kAttentionBlock queries of one segment.
struct QueryBlock {
  QueryBlock(const Attention& call, const PackedTrees& packed, int64_t segment, int64_t first)
      : row(call.segments[segment].first_query + first),
        position(call.segments[segment].first_position() + first),
        count(std::min(kAttentionBlock, call.segments[segment].queries - first)),
        keys(packed.blocks[segment]) {}

  int64_t row;
  int64_t position;
  int64_t count;
  std::span<const KeyBlock> keys;
};

// Cuts a thread's scratch memory into `per_key` arrays with a row for each key of a tree, `per_query` with one for each
// query of a block, and `scores` blocks of scores.
struct ScratchPlan {
  ScratchPlan(const Attention& call, const PackedTrees& packed, int64_t per_key, int64_t per_query, int64_t scores) {
    int64_t longest = 0;
    for (const Tree& tree : packed.trees) longest = std::max(longest, packed.rows_of(tree));
    key_floats = longest * padded_width(call.head_dim);
    query_floats = kAttentionBlock * padded_width(call.head_dim);
    floats = per_key * key_floats + per_query * query_floats + scores * kBlockScores;
  }

  int64_t key_floats;
  int64_t query_floats;
  int64_t floats;
};

// Hides the rows that only pad a block's scores [keys, queries]. Past a fork they are the keys of another text.
inline void hide_padding(const KeyBlock& keys, int64_t depth, float* scores) {
  if (keys.count >= depth) return;
  std::fill(scores + keys.count * kAttentionBlock, scores + depth * kAttentionBlock,
            -std::numeric_limits<float>::infinity());
}

}  // namespace shardtune::ops::tuned
