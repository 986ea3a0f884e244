#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "data/options.h"
#include "data/sample.h"

namespace shardtune::data {

// What became of a file's rows.
struct RowCounts {
  int64_t cut = 0;               // Kept, but only up to max_length.
  int64_t empty_prompt = 0;      // Kept, though the prompt is empty.
  int64_t lost_tool_calls = 0;   // Hold tool calls that the template does not write.
  int64_t no_label = 0;          // Skipped.
  int64_t empty_answer = 0;      // Skipped: an answer or the text is empty.
  int64_t nothing_to_train = 0;  // Skipped: no token is trained, however long max_length is.
  int64_t answer_cut_off = 0;    // Skipped: every trained token lies past max_length.

  int64_t skipped() const { return no_label + empty_answer + nothing_to_train + answer_cut_off; }
};

// The largest input id or label, for checking against a model's vocabulary.
struct LargestId {
  TokenId id = -1;
  std::string place;  // Where it first occurs, as in "train.jsonl, line 7".
};

// Tokenised samples in file order. A sample is one sequence, or for a preference the chosen and the rejected one. Each
// sequence has at least one trained token, unless the samples have labels: then it has none.
class Dataset {
 public:
  Task task() const { return task_; }  // Never kAuto.
  bool is_labelled() const { return task_ == Task::kClass || task_ == Task::kNumber; }
  int64_t sequences_per_sample() const { return task_ == Task::kPreference ? 2 : 1; }
  int64_t size() const { return (std::ssize(starts_) - 1) / sequences_per_sample(); }

  // Both are valid until the set is changed or destroyed.
  Sample sequence(int64_t index, int64_t which) const;
  Sample operator[](int64_t index) const { return sequence(index, 0); }

  // A number, or an index into the classes.
  float label(int64_t index) const { return labels_.at(index); }
  const std::vector<std::string>& classes() const { return classes_; }

  int64_t tokens() const { return starts_.back(); }
  int64_t trained_tokens() const { return trained_tokens_; }
  int64_t longest_sample() const { return longest_sample_; }  // With all its sequences.
  int64_t longest_sequence() const { return longest_sequence_; }

  // Both describe the whole file, also in a set that holds only part of it.
  const LargestId& largest_id() const { return largest_id_; }
  const RowCounts& row_counts() const { return row_counts_; }

  // Numbers the classes as `known` does, if it has them all.
  void adopt_classes(const std::vector<std::string>& known);

  // The samples at `indices`, in that order.
  Dataset select(std::span<const int64_t> indices) const;

 private:
  friend class DatasetBuilder;
  void append(std::span<const Sample> sequences);

  Task task_ = Task::kNextToken;
  LabelledTokens storage_;
  std::vector<int64_t> starts_ = {0};
  std::vector<float> labels_;
  std::vector<std::string> classes_;
  int64_t trained_tokens_ = 0;
  int64_t longest_sample_ = 0;
  int64_t longest_sequence_ = 0;
  LargestId largest_id_;
  RowCounts row_counts_;
};

}  // namespace shardtune::data
