#pragma once

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "data/encode/question_row.h"
#include "data/sources/split.h"

// A file's rows as questions for a model. Unlike samples, none is left out, cut or reordered.
namespace shardtune::data {

struct QuestionRow {
  Question question;
  std::string fault;  // Why it cannot be answered, with its place. Otherwise empty.
  std::string cells;  // With `keeps_cells`, the row as the file has it: a JSON object.
};

struct QuestionOptions {
  std::string input;  // As data.train would name it.
  // The model's run's data options with the user's over them, and the user's with only those of the run that name no
  // column and no syntax. The second are for a file that has none of the run's columns.
  DataOptions trained;
  DataOptions bare;
  Asking asking;
  int64_t most_tokens = 0;  // Of a question.
  int64_t vocabulary = 0;
  bool keeps_cells = false;
};

class Questions {
 public:
  // Reads and checks every row, keeps none, and logs a summary. Throws an InputError for the first that training would
  // refuse too. A row that training would skip or cut gets a fault instead.
  Questions(QuestionOptions options, ChatFormat format);

  int64_t size() const { return size_; }
  int64_t faults() const { return faults_; }
  int64_t longest() const { return longest_; }  // In tokens.

  // Reads the rows again, in order.
  void for_each(const std::function<void(QuestionRow)>& take);

 private:
  void check_rows();
  void read_file(const DataFile& file, const std::function<void(QuestionRow)>& take);
  Columns columns_of(const DataFile& file, Row& first);
  QuestionRow encode(Row& row, const Columns& columns) const;

  QuestionOptions given_;
  ChatFormat format_;
  std::vector<DataFile> files_;
  DataOptions reading_;  // Those that turned out to fit the files.
  Split::Rows wanted_;
  bool has_columns_ = false;  // Some of those that `reading_` names.
  int64_t rows_seen_ = 0;     // Outside `wanted_` too.
  int64_t size_ = 0;
  int64_t faults_ = 0;
  int64_t longest_ = 1;
  std::string summary_;
};

}  // namespace shardtune::data
