#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/options.h"
#include "data/read/row_number.h"
#include "data/sample.h"
#include "data/store/mapped_file.h"

// Tokenised samples on disk. The files of this folder write them, cache them between runs, hold some out for
// validation and shuffle the rest.
namespace shardtune::data {

struct Prompt;  // See data/prompt.h.

// What became of a file's rows.
struct RowCounts {
  int64_t cut = 0;           // Kept, but only max_length tokens of them.
  int64_t empty_prompt = 0;  // Kept, though the prompt is empty.
  int64_t with_context = 0;
  int64_t split = 0;               // Kept as several samples.
  int64_t tool_calls_as_text = 0;  // Hold tools that the template has no place for.
  int64_t no_label = 0;            // Skipped.
  int64_t empty_answer = 0;        // Skipped: an answer or the text is empty.
  int64_t bad_answer = 0;          // Skipped: its label says so.
  int64_t nothing_to_train = 0;    // Skipped: no token is trained, however long max_length is.
  int64_t answer_cut_off = 0;      // Skipped: every trained token lies past max_length.
  int64_t equal_sides = 0;         // Skipped: a pair that differs only past max_length.
  int64_t no_prompt = 0;           // Skipped, among prompts, like the next.
  int64_t long_prompt = 0;         // It has more than prompt_limit() tokens.
  int64_t no_expected = 0;         // Kept: a prompt without an expected answer.
  int64_t desirable = 0;           // Unpaired answers by their label, whether kept or not.
  int64_t undesirable = 0;

  int64_t largest_bytes = 0;  // Of a row, roughly.

  int64_t skipped() const {
    return no_label + empty_answer + bad_answer + nothing_to_train + answer_cut_off + equal_sides + no_prompt +
           long_prompt;
  }
};

// The largest input id or label, for checking against a model's vocabulary.
struct LargestId {
  TokenId id = -1;
  std::string place;  // Where it first occurs, as in "train.jsonl, line 7".
};

// Hashes that samples share if one would give away another's answer.
struct Kin {
  uint64_t opening = 0;  // All before the first answer.
  uint64_t family = 0;   // The row, or the first of its chain.
};

// The row that a sample was made from.
struct Origin {
  auto operator<=>(const Origin&) const = default;

  int64_t file = 0;  // Among the set's files.
  RowNumber number;
};

// Tokenised samples in file order, mapped from a file and cheap to copy. A sample is one sequence, or for a preference
// the chosen and the rejected one. Each sequence has at least one trained token, unless the samples are prompts or
// for a head: then it has none. In an unpaired answer, every token from the first trained one on is trained, unless
// the file's own token ids and labels say otherwise.
class Dataset {
 public:
  struct Entry {
    int64_t offset = 0;  // Of the sequence's ids in the file. Its labels follow them, and then its attachment.
    int32_t length = 0;
    int32_t trained = 0;
    Kin kin;
    Origin origin;
  };

  struct Facts {
    Task task = Task::kNextToken;
    std::vector<std::string> classes;    // Or the columns of several targets.
    std::vector<int64_t> class_numbers;  // Classes are sorted only once all are known.
    LargestId largest_id;
    RowCounts row_counts;
    std::string shared_system;
    int shared_thinking = -1;         // 0 or 1 if all samples set enable_thinking alike.
    std::vector<int64_t> part_sizes;  // Of the entries of a mix.
    std::vector<std::string> files;
  };

  Dataset() = default;
  // The file has an Entry for each sequence in the bytes [index_begin, index_end).
  Dataset(Facts facts, const File& file, int64_t index_begin, int64_t index_end);

  Task task() const { return facts_.task; }  // Never kAuto.
  bool is_labelled() const { return data::is_labelled(task()); }
  int64_t sequences_per_sample() const { return task() == Task::kPreference ? 2 : 1; }
  int64_t size() const { return sequences_ / sequences_per_sample(); }

  // Both are valid until the set is destroyed.
  Sample sequence(int64_t index, int64_t which) const;
  Sample operator[](int64_t index) const { return sequence(index, 0); }

  // Only of kPrompts.
  Prompt prompt(int64_t index) const;

  // The bytes of a prompt's row, without its place, or of a sample's targets, for noticing that they have changed.
  // Empty for samples that have neither. Valid until the set is destroyed.
  std::string_view attachment(int64_t index) const;

  // An index into the classes, or for each column a number, or 0 or 1. An unpaired answer has 1 if it is desirable.
  std::vector<float> targets(int64_t index) const;
  int64_t targets_per_sample() const;
  Kin kin(int64_t index) const { return entry(index, 0).kin; }
  Origin origin(int64_t index) const { return entry(index, 0).origin; }
  const std::vector<std::string>& files() const { return facts_.files; }
  const std::vector<int64_t>& part_sizes() const { return facts_.part_sizes; }
  const std::vector<std::string>& classes() const { return facts_.classes; }

  int64_t tokens() const { return tokens_; }
  int64_t trained_tokens() const { return trained_tokens_; }
  int64_t longest_sample() const { return longest_sample_; }  // With all its sequences.
  int64_t longest_sequence() const { return longest_sequence_; }

  // These describe the whole file, also in a set that holds only part of it.
  const LargestId& largest_id() const { return facts_.largest_id; }
  const RowCounts& row_counts() const { return facts_.row_counts; }
  const std::string& shared_system() const { return facts_.shared_system; }  // Empty unless all samples open with it.

  std::optional<bool> shared_thinking() const;

  // The memory that the set takes: if it is used a few samples at a time, and if all at once.
  int64_t resident_bytes() const;
  int64_t stored_bytes() const;

  // Numbers the classes as `known` does, if it has them all.
  void adopt_classes(const std::vector<std::string>& known);

  // The samples whose index passes the test.
  Dataset select(const std::function<bool(int64_t)>& is_wanted) const;

  // A copy with a file of its own. The kernel maps far more than a sample around each one that is touched, so samples
  // that are used all at once must lie together.
  Dataset compacted() const;

 private:
  const Entry& entry(int64_t index, int64_t which) const;
  std::span<const float> stored_targets(const Entry& one) const;
  std::string_view after_labels(const Entry& one) const;
  void use_index(const File& file, int64_t begin, int64_t end);

  Facts facts_;
  std::shared_ptr<const MappedFile> storage_;
  std::shared_ptr<const MappedFile> index_;
  int64_t index_begin_ = 0;
  int64_t sequences_ = 0;
  int64_t tokens_ = 0;
  int64_t trained_tokens_ = 0;
  int64_t prompt_bytes_ = 0;
  int64_t longest_sample_ = 0;
  int64_t longest_sequence_ = 0;
};

}  // namespace shardtune::data
