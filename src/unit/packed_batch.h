#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "ops/kernels.h"

namespace shardtune::unit {

// Labels are unshifted: labels[i] is predicted from ids[0..i). A negative one is not trained.
// A sequence without labels is for a head, which reads its last token.
struct Sequence {
  std::span<const int32_t> ids;
  std::span<const int32_t> labels;
  uint64_t noise_key = 0;          // For dropout and noise: a function of the seed, the step and the sequence alone.
  std::vector<float> targets;      // For a head: the index of a class, or a value for each output.
  std::optional<float> reference;  // The reference model's log-probability of the trained tokens, where that is kept.

  // Of a sampled completion: how much better it was than its group, and each trained token's log-probability under the
  // weights that sampled it. That is left out while those are still the model's.
  double advantage = 0;
  std::span<const float> sampled_log_probs;

  // The rows that are scored: one for a head.
  int64_t trained_tokens() const;

  // Under a causal mask, the tokens from the last trained one on affect no loss, but for the experts' balancing loss,
  // which takes the `whole` sequence.
  int64_t useful_length(bool whole = false) const;

  // The tokens before the first row that is scored: all that a prompt's completions have in common.
  std::span<const int32_t> stem() const;
};

// What a step counts, and never splits between micro-batches.
using Sample = std::vector<Sequence>;

// Where the start of a sequence lies, if it is another's too and so has no rows of its own.
struct Stem {
  int64_t first_row = 0;
  int64_t rows = 0;
};

// A micro-batch: sequences laid end to end, with no padding. It may be empty.
struct PackedBatch {
  std::vector<int32_t> ids;
  std::vector<int32_t> positions;
  std::vector<int32_t> noise_keys;  // Of each token, for ops::Draw.
  std::vector<ops::Segment> segments;
  std::vector<Stem> stems;             // Of each segment. Empty unless one is a branch.
  std::vector<int64_t> whole_lengths;  // Of each segment's sequence, with the end that affects no loss.
  std::vector<int32_t> scored_rows;    // The rows whose prediction is wanted,
  std::vector<int32_t> targets;  // and the token that each should predict. Empty when generating, and 0 for a head.

  int64_t tokens() const { return std::ssize(ids); }

  // Keeps the memory.
  void clear();

  void add(const Sequence& sequence, bool whole = false) { add_from(0, sequence, whole); }

  // Adds only what follows the sequence's stem, which must be that of the last one added.
  void add_branch(const Sequence& sequence);

  // Continues the text with the number `text`, which has `cached` tokens in a key and value cache, from the row
  // `cache_row` on. It has `whole_length` so far, which is more than these if a prompt goes in by parts.
  void add_continuation(std::span<const int32_t> new_ids, int64_t text, int64_t cache_row, int64_t cached,
                        int64_t whole_length);

 private:
  void add_from(int64_t first, const Sequence& sequence, bool whole);
  void append(std::span<const int32_t> new_ids, int64_t first_key, int64_t first_position);
};

}  // namespace shardtune::unit
