#include "step/forest.h"

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

namespace shardtune::step {
namespace {

// A row's token, and the one that it predicts or would predict.
using RowKey = std::pair<int32_t, int32_t>;

// It sorts last, so that a sequence which is the start of another lies in that one's rows.
constexpr RowKey kEnded{std::numeric_limits<int32_t>::max(), 0};

RowKey key_of(const unit::Sequence& sequence, int64_t rows, int64_t row) {
  if (row >= rows) return kEnded;
  if (row + 1 == std::ssize(sequence.ids)) return {sequence.ids[row], -1};
  const bool has_target = !sequence.labels.empty() && sequence.labels[row + 1] >= 0;
  return {sequence.ids[row], (has_target ? sequence.labels : sequence.ids)[row + 1]};
}

std::vector<int64_t> numbers_below(int64_t count) {
  std::vector<int64_t> numbers(count);
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

}  // namespace

Forest::Forest(std::span<const unit::Sample> samples, const objective::Objective& objective, const Sharing& sharing,
               bool whole) {
  std::vector<unit::Sequence> sequences;
  for (const unit::Sample& sample : samples) {
    for (size_t which = 0; which < sample.size(); ++which) {
      leaves_.push_back({.rows = sample[which].useful_length(whole)});
      if (sharing) sequences.push_back(objective.as_scored(sample, which));
    }
    first_leaf_.push_back(std::ssize(leaves_));
  }
  if (sequences.size() < 2) return;
  grow(sequences, sharing.least_rows);
  const int64_t saved = rows_apart() - rows(numbers_below(std::ssize(samples)));
  if (static_cast<double>(saved) < sharing.least_saving * static_cast<double>(rows_apart())) flatten();
}

Forest::Forest(std::span<const int64_t> lengths, int64_t sequences) {
  for (const int64_t length : lengths) {
    leaves_.insert(leaves_.end(), sequences, {.rows = length});
    first_leaf_.push_back(std::ssize(leaves_));
  }
}

// A radix sort from the first row on, which finds the forks as it goes.
void Forest::grow(std::span<const unit::Sequence> sequences, int64_t least_rows) {
  struct Group {
    std::span<int64_t> members;
    int64_t depth;  // They agree in so many rows.
    int64_t fork;
  };
  std::vector<int64_t> order = numbers_below(std::ssize(sequences));
  std::vector<Group> open = {{order, 0, 0}};
  while (!open.empty()) {
    Group group = open.back();
    open.pop_back();
    const auto key = [&](int64_t leaf) { return key_of(sequences[leaf], leaves_[leaf].rows, group.depth); };
    const auto goes_on_together = [&] {
      const RowKey first = key(group.members.front());
      return first != kEnded && std::ranges::all_of(group.members, [&](int64_t leaf) { return key(leaf) == first; });
    };
    while (goes_on_together()) ++group.depth;
    if (group.depth - forks_[group.fork].depth >= least_rows) {
      forks_.push_back({group.fork, group.depth});
      group.fork = std::ssize(forks_) - 1;
    }
    for (const int64_t leaf : group.members) leaves_[leaf].fork = group.fork;
    std::ranges::stable_sort(group.members, {}, key);
    for (std::span rest = group.members; !rest.empty() && key(rest.front()) != kEnded;) {
      const int64_t count = std::ranges::upper_bound(rest, key(rest.front()), {}, key) - rest.begin();
      if (count > 1) open.push_back({rest.first(count), group.depth + 1, group.fork});
      rest = rest.subspan(count);
    }
  }
  for (int64_t place = 0; const int64_t leaf : order) leaves_[leaf].place = place++;
  if (!shares()) flatten();
}

void Forest::flatten() {
  forks_.resize(1);
  for (Leaf& leaf : leaves_) leaf = {.rows = leaf.rows};
}

std::span<const Forest::Leaf> Forest::leaves_of(int64_t sample) const {
  return std::span(leaves_).subspan(first_leaf_[sample], first_leaf_[sample + 1] - first_leaf_[sample]);
}

int64_t Forest::common_rows(const Leaf& first, const Leaf& second) const {
  int64_t one = first.fork;
  int64_t other = second.fork;
  while (one != other) {
    int64_t& later = one > other ? one : other;
    later = forks_[later].parent;
  }
  return forks_[one].depth;
}

int64_t Forest::rows_beside(int64_t sample, std::span<const Leaf> others) const {
  const std::span<const Leaf> own = leaves_of(sample);
  int64_t rows = 0;
  for (size_t i = 0; i < own.size(); ++i) {
    int64_t common = 0;
    for (const Leaf& other : others) common = std::max(common, common_rows(own[i], other));
    for (const Leaf& earlier : own.first(i)) common = std::max(common, common_rows(own[i], earlier));
    rows += own[i].rows - common;
  }
  return rows;
}

std::vector<int64_t> Forest::samples_in_order() const {
  std::vector<int64_t> order = numbers_below(samples());
  std::ranges::stable_sort(order, {}, [&](int64_t sample) { return leaves_of(sample).front().place; });
  return order;
}

std::vector<Forest::Branch> Forest::lay_out(std::span<const int64_t> samples) const {
  std::vector<Branch> branches;
  for (const int64_t sample : samples) {
    for (int64_t sequence = 0; sequence < std::ssize(leaves_of(sample)); ++sequence)
      branches.push_back({sample, sequence, std::ssize(branches)});
  }
  const auto leaf_of = [&](const Branch& branch) -> const Leaf& { return leaves_of(branch.sample)[branch.sequence]; };
  if (shares()) std::ranges::sort(branches, {}, [&](const Branch& branch) { return leaf_of(branch).place; });
  for (size_t i = 0; i < branches.size(); ++i) {
    Branch& branch = branches[i];
    if (i > 0) branch.shared_rows = common_rows(leaf_of(branch), leaf_of(branches[i - 1]));
    branch.own_rows = leaf_of(branch).rows - branch.shared_rows;
  }
  return branches;
}

int64_t Forest::rows(std::span<const int64_t> samples) const {
  int64_t rows = 0;
  for (const Branch& branch : lay_out(samples)) rows += branch.own_rows;
  return rows;
}

int64_t Forest::rows_apart() const {
  int64_t rows = 0;
  for (const Leaf& leaf : leaves_) rows += leaf.rows;
  return rows;
}

void Forest::lengthen(int64_t rows, int64_t longest) {
  for (Leaf& leaf : leaves_) leaf.rows += rows;
  cut_at(longest);
}

void Forest::cut_at(int64_t rows) {
  for (Leaf& leaf : leaves_) leaf.rows = std::min(leaf.rows, rows);
  for (Fork& fork : forks_) fork.depth = std::min(fork.depth, rows);
}

}  // namespace shardtune::step
