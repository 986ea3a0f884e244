#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "data/encode/row_encoder.h"
#include "data/store/sample_file.h"

namespace shardtune::data {

// Writes a set's samples to a file: cuts the long ones, drops those with nothing to train, and counts both.
class DatasetBuilder {
 public:
  DatasetBuilder(const File& file, const ChatFormat& format) : format_(format), writer_(file) {}

  // Before the rows of each entry of a mix. Without classes in `options`, which must outlive the builder, those of a
  // classification are the labels that occur.
  void start_part(const DataOptions& options);
  int64_t samples_of_part() const { return facts_.part_sizes.back(); }

  // Before the first row of each file.
  void start_file(const std::string& name, Task task, const Columns& columns);

  // Likewise, with Table::class_names. Throws an InputError, without the place, if an earlier file had others.
  void set_class_names(std::vector<std::string> names);

  // Throws an InputError, without the place, for a label that does not suit the task.
  void add(EncodedRow row, const Place& place, RowNumber number, uint64_t family);

  void note_size(size_t row_bytes);

  // Goes on with a text that is cut into pieces.
  void add_to_text(const EncodedRow& passage, bool is_last, std::string_view file);

  void finish(Reading reading);

 private:
  // One class, however it is spelt.
  struct Class {
    int64_t order = 0;  // How many came before it.
    std::map<std::string, int64_t> spellings;
  };

  bool cut(LabelledTokens& tokens, bool is_chat, bool keeps_end) const;
  bool cut_pair(EncodedRow& row) const;
  void count_verdicts(const EncodedRow& row);
  bool add_prompt(const EncodedRow& row, Kin kin);
  bool add_both_answers(EncodedRow& row, const std::function<std::string()>& place, Kin kin);
  bool add_samples(EncodedRow& row, const std::function<std::string()>& place, Kin kin);
  float class_index(const std::string& label);
  void name_classes(Reading& reading);

  const DataOptions* options_ = nullptr;
  const ChatFormat& format_;
  SampleWriter writer_;
  Dataset::Facts facts_;
  Origin origin_;  // Of the row that is being added.
  std::map<std::string, Class> classes_;
  std::vector<std::string> stored_names_;  // Of the classes, by number, if a file has given them.
  std::vector<TokenId> text_;
  int64_t pieces_ = 0;
  bool has_samples_ = false;
  bool reads_pairs_ = false;
  std::string bad_number_;  // 0 or -1, whichever has labelled an answer as bad.
};

}  // namespace shardtune::data
