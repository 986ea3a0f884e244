#include "ops/trees.h"

#include <map>

namespace shardtune::ops {

std::vector<Tree> trees_of(std::span<const Segment> segments) {
  std::vector<Tree> trees;
  for (int64_t index = 0; index < std::ssize(segments); ++index) {
    const Segment& own = segments[index];
    if (!own.is_branch()) {
      trees.push_back({index, index + 1});
      continue;
    }
    expect(!trees.empty() && own.parent >= trees.back().root && own.parent < index, "a parent earlier in the tree");
    const Segment& parent = segments[own.parent];
    expect(own.parent_rows > 0 && own.parent_rows <= parent.queries && own.first_key == own.first_query &&
               own.first_position() == parent.first_position() + own.parent_rows,
           "a branch that goes on from a row of its parent");
    expect(segments[trees.back().root].begins_text(), "a tree that begins its text");
    ++trees.back().end;
  }
  return trees;
}

std::vector<Ancestor> ancestors_of(std::span<const Segment> segments, const Segment& branch) {
  std::vector<Ancestor> ancestors;
  for (const Segment* child = &branch; child->is_branch(); child = &segments[child->parent])
    ancestors.push_back({child->parent, child->parent_rows});
  std::ranges::reverse(ancestors);
  return ancestors;
}

int64_t row_before(std::span<const Segment> segments, const Segment& branch, int64_t age) {
  for (const Segment* child = &branch; child->is_branch(); child = &segments[child->parent]) {
    if (age <= child->parent_rows) return segments[child->parent].first_query + child->parent_rows - age;
    age -= child->parent_rows;
  }
  return -1;
}

std::vector<Segment> cut_at_forks(std::span<const Segment> segments) {
  // For each segment, its children by the rows that they follow.
  std::vector<std::multimap<int64_t, int64_t>> children(segments.size());
  for (int64_t index = 0; index < std::ssize(segments); ++index) {
    if (segments[index].is_branch()) children[segments[index].parent].emplace(segments[index].parent_rows, index);
  }
  struct Rest {
    int64_t segment;
    int64_t done;    // Its rows that are in pieces already.
    int64_t parent;  // The piece that it follows.
  };
  std::vector<Rest> stack;
  for (const Tree& tree : trees_of(segments)) stack.push_back({tree.root, 0, -1});
  std::ranges::reverse(stack);

  std::vector<Segment> pieces;
  while (!stack.empty()) {
    const Rest rest = stack.back();
    stack.pop_back();
    const Segment& whole = segments[rest.segment];
    const auto& forks = children[rest.segment];
    const auto next = forks.upper_bound(rest.done);
    const int64_t end = next == forks.end() ? whole.queries : next->first;
    const int64_t index = std::ssize(pieces);
    Segment piece = whole;
    piece.first_query += rest.done;
    piece.first_key += rest.done;
    piece.queries = end - rest.done;
    piece.keys = whole.first_position() + end;
    piece.parent = rest.parent;
    piece.parent_rows = piece.is_branch() ? pieces[rest.parent].queries : 0;
    pieces.push_back(piece);
    for (auto fork = next; fork != forks.end() && fork->first == end; ++fork) stack.push_back({fork->second, 0, index});
    if (end < whole.queries) stack.push_back({rest.segment, end, index});
  }
  return pieces;
}

}  // namespace shardtune::ops
