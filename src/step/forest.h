#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "objective/objective.h"
#include "unit/packed_batch.h"

namespace shardtune::step {

// Which prefixes are worth computing once. By default none is.
struct Sharing {
  explicit operator bool() const { return least_rows > 0; }

  int64_t least_rows = 0;   // From the start to the first fork, and from each fork to the next.
  double least_saving = 0;  // The share of its rows that a set of samples must save, or else it shares nothing.
};

// The rows that some samples have in common. It keeps none of their tokens.
//
// Two sequences share a row if they agree up to its token and also in the token that it predicts. A shared row
// therefore has one target at most, at the price of one row for each branch.
class Forest {
 public:
  // Of the sequences as the objective scores them. `whole` is as for Sequence::useful_length.
  Forest(std::span<const unit::Sample> samples, const objective::Objective& objective, const Sharing& sharing,
         bool whole = false);

  // Samples with nothing in common, each of so many `sequences` of its length.
  explicit Forest(std::span<const int64_t> lengths, int64_t sequences = 1);

  int64_t samples() const { return std::ssize(first_leaf_) - 1; }
  bool shares() const { return forks_.size() > 1; }

  // Depth first, by their first sequences: neighbours have the most in common.
  std::vector<int64_t> samples_in_order() const;

  // The rows of a sample by itself, and those of them that an `other` lacks.
  int64_t rows(int64_t sample) const { return rows_beside(sample, {}); }
  int64_t rows_after(int64_t sample, int64_t other) const { return rows_beside(sample, leaves_of(other)); }

  // The sequences of some samples, in the order in which PackedBatch::add takes them.
  struct Branch {
    int64_t sample = 0;
    int64_t sequence = 0;     // In its sample,
    int64_t index = 0;        // and among the sequences of all these samples in turn.
    int64_t shared_rows = 0;  // With the branch before.
    int64_t own_rows = 0;
  };
  std::vector<Branch> lay_out(std::span<const int64_t> samples) const;
  int64_t rows(std::span<const int64_t> samples) const;

  // The rows of all the samples if they shared none.
  int64_t rows_apart() const;

  // For plans: as if nothing were shared, or every sequence went on in a way of its own, or ended sooner.
  void flatten();
  void lengthen(int64_t rows, int64_t longest);
  void cut_at(int64_t rows);

 private:
  struct Fork {
    int64_t parent = 0;  // It comes earlier.
    int64_t depth = 0;   // The rows before it.
  };
  struct Leaf {
    int64_t rows = 0;
    int64_t fork = 0;   // The last on its way.
    int64_t place = 0;  // In depth-first order.
  };

  void grow(std::span<const unit::Sequence> sequences, int64_t least_rows);
  std::span<const Leaf> leaves_of(int64_t sample) const;
  int64_t common_rows(const Leaf& first, const Leaf& second) const;
  int64_t rows_beside(int64_t sample, std::span<const Leaf> others) const;

  std::vector<Fork> forks_ = {{}};  // The first is the root, before any row.
  std::vector<Leaf> leaves_;        // For each sequence of each sample in turn.
  std::vector<int64_t> first_leaf_ = {0};
};

}  // namespace shardtune::step
