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
};

// What a step counts, and never splits between micro-batches.
using Sample = std::vector<Sequence>;

// A micro-batch: sequences laid end to end, with no padding. One that opens like the one before it has rows only for
// the rest, as a branch. It may be empty.
struct PackedBatch {
  std::vector<int32_t> ids;
  std::vector<int32_t> positions;
  std::vector<int32_t> noise_keys;  // Of each token, for ops::Draw.
  std::vector<ops::Segment> segments;
  std::vector<int64_t> whole_lengths;  // Of each segment's sequence, with the end that affects no loss.
  std::vector<int32_t> scored_rows;    // The rows whose prediction is wanted, each once and rising,
  std::vector<int32_t> targets;  // and the token that each should predict. Empty when generating, and 0 for a head.

  int64_t tokens() const { return std::ssize(ids); }

  // Keeps the memory.
  void clear();

  // Its first `shared_rows` are those of the sequence that was added last, and predict the same tokens if any. Returns
  // the row that predicts each of its trained tokens.
  std::vector<int32_t> add(const Sequence& sequence, bool whole = false, int64_t shared_rows = 0);

  // Continues the text with the number `text`, which has `cached` tokens in a key and value cache, from the row
  // `cache_row` on. It has `whole_length` so far, which is more than these if a prompt goes in by parts.
  void add_continuation(std::span<const int32_t> new_ids, int64_t text, int64_t cache_row, int64_t cached,
                        int64_t whole_length);

 private:
  void add_rows(const Sequence& sequence, int64_t first_position, int64_t length);
  void score(int32_t row, int32_t target);
  void append(std::span<const int32_t> new_ids, int64_t first_key, int64_t first_position);

  std::vector<int32_t> last_rows_;  // Of each token of the sequence that was added last.
};

}  // namespace shardtune::unit
