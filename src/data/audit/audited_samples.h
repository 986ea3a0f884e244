#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>

#include "data/audit/record_sorter.h"
#include "data/load.h"

namespace shardtune::data {

// The training samples and then the validation samples, under one index, as the audit compares and quotes them.
// A sample's answer is its last stretch of trained tokens, and its prompt all that comes before.
class AuditedSamples {
 public:
  explicit AuditedSamples(const LoadedData& data);

  Task task() const { return data_.train.task(); }
  int64_t size() const { return data_.train.size() + (data_.validation ? data_.validation->size() : 0); }
  bool is_held_out(int64_t index) const { return index >= data_.train.size(); }

  // Whether the sample stands for a row of data.train: it is the row's last, and no piece of a long text.
  bool is_training_row(int64_t index) const;

  // Records with one key should have one value. Capitals and spacing do not count.
  Record claim(int64_t index) const;

  // The key is all before the first answer, and the value whether the sample is held out.
  Record opening(int64_t index) const;

  // Of a pair, those of its longer side. The second is 0 unless a prompt has an answer.
  int64_t tokens(int64_t index) const;
  int64_t answer_tokens(int64_t index) const;

  Origin origin(int64_t index) const;
  std::string place(int64_t index) const;
  std::string prompt_text(int64_t index) const;
  std::string answer_text(int64_t index) const;

 private:
  using Ids = std::span<const TokenId>;

  std::pair<const Dataset&, int64_t> locate(int64_t index) const;
  uint64_t loose_hash(Ids ids) const;
  void find_frame();

  const LoadedData& data_;
  bool names_files_ = false;
  // What the template puts before and after every prompt.
  std::vector<TokenId> frame_start_;
  std::vector<TokenId> frame_end_;
};

}  // namespace shardtune::data
