#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "data/sample.h"

namespace shardtune::data {

// What became of a file's rows.
struct RowCounts {
  int64_t cut = 0;               // Kept, but only up to max_length.
  int64_t empty_prompt = 0;      // Kept, though the prompt is empty.
  int64_t lost_tool_calls = 0;   // Hold tool calls that the template does not write.
  int64_t empty_answer = 0;      // Skipped: an answer or the text is empty.
  int64_t nothing_to_train = 0;  // Skipped: no token is trained, however long max_length is.
  int64_t answer_cut_off = 0;    // Skipped: every trained token lies past max_length.

  int64_t skipped() const { return empty_answer + nothing_to_train + answer_cut_off; }
};

// The largest input id or label, for checking against a model's vocabulary.
struct LargestId {
  TokenId id = -1;
  std::string place;  // Where it first occurs, as in "train.jsonl, line 7".
};

// Tokenised samples in file order. Each has at least one trained token.
class Dataset {
 public:
  int64_t size() const { return std::ssize(starts_) - 1; }

  // Valid until the set is changed or destroyed.
  Sample operator[](int64_t index) const;

  int64_t tokens() const { return starts_.back(); }
  int64_t trained_tokens() const { return trained_tokens_; }
  int64_t longest_sample() const { return longest_sample_; }

  // Both describe the whole file, also in a set that holds only part of it.
  const LargestId& largest_id() const { return largest_id_; }
  const RowCounts& row_counts() const { return row_counts_; }

  // The samples at `indices`, in that order.
  Dataset select(std::span<const int64_t> indices) const;

 private:
  friend class DatasetBuilder;
  void append(Sample sample);

  LabelledTokens storage_;
  std::vector<int64_t> starts_ = {0};
  int64_t trained_tokens_ = 0;
  int64_t longest_sample_ = 0;
  LargestId largest_id_;
  RowCounts row_counts_;
};

}  // namespace shardtune::data
