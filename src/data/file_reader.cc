#include "data/file_reader.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <limits>
#include <optional>
#include <thread>
#include <utility>

#include "base/log.h"
#include "base/progress.h"
#include "base/quantity.h"
#include "data/encode/row_encoder.h"
#include "data/prompt_survey.h"
#include "data/read/table.h"
#include "data/schema/conventions.h"
#include "data/schema/labels.h"
#include "data/schema/task_columns.h"
#include "data/schema/unused_columns.h"
#include "data/store/cache_key.h"
#include "data/store/dataset_builder.h"
#include "data/store/reading.h"
#include "data/store/token_cache.h"

namespace shardtune::data {
namespace {

// A round of rows is read, then tokenised by all threads, then written. Its size bounds the memory.
constexpr size_t kRowsPerRound = 4096;
constexpr size_t kBytesPerRound = size_t{4} << 20;

constexpr int64_t kBytesWorthProgress = 8 << 20;

int64_t bytes_in(std::span<const DataFile> files) {
  int64_t bytes = 0;
  for (const DataFile& file : files) bytes += file.bytes;
  return bytes;
}

// A value such as 1,250 can be read only in the light of its whole column.
std::vector<DecimalMark> decimal_marks_in(const DataFile& file, const Row& first, const Columns& columns,
                                          DataOptions options) {
  std::vector marks(columns.labels.size(), DecimalMark(first.separator != ';'));
  if (first.shows_numbers) std::ranges::for_each(marks, [](DecimalMark& mark) { mark.observe("0.5"); });
  options.parent.clear();
  try {
    for (const std::unique_ptr<Table> table = open_table(file, options); std::optional<Row> row = table->next();) {
      standardise(*row, options);
      for (size_t i = 0; i < marks.size(); ++i) marks[i].observe(label_in(row->cells, columns.labels[i]));
    }
  } catch (const InputError&) {
    return marks;  // The reading proper names the first bad row.
  }
  return marks;
}

class SetReader {
 public:
  SetReader(const File& output, const ChatFormat& format, int threads)
      : format_(format), threads_(threads), builder_(output, format) {}

  void read(std::span<const Part> parts, std::span<const std::vector<DataFile>> files) {
    for (const std::vector<DataFile>& own : files) total_bytes_ += bytes_in(own);
    if (total_bytes_ >= kBytesWorthProgress) progress_.emplace("tokenising", total_bytes_);
    is_mix_ = parts.size() > 1;
    parts_ = parts;
    files_ = files;
    int64_t count = 0;
    for (; part_ < parts.size(); ++part_) {
      options_ = &parts[part_].options;
      builder_.start_part(*options_);
      wanted_ = rows_wanted(parts[part_].source, files[part_], *options_);
      rows_before_ = rows_seen_;
      for (const DataFile& file : files[part_]) {
        read_file(file);
        bytes_done_ += file.bytes;
        ++count;
      }
      if (is_mix_ && builder_.samples_of_part() == 0)
        throw InputError("{} has no usable row; look at it alone with the data verb, or leave it out",
                         parts[part_].source.name());
    }
    if (progress_) progress_->update(total_bytes_, counted(rows_seen_, "row"));
    if (count > 1) reading_.summary = counted(count, "file") + ", " + reading_.summary;
    builder_.finish(reading_);
  }

  size_t part() const { return part_; }

 private:
  void read_file(const DataFile& file) {
    const std::unique_ptr<Table> table = open_table(file, *options_);
    std::optional<Row> row = table->next();
    if (!row) return;
    Columns columns = start(file, *row);
    if (task_ == Task::kPrompts) {
      if (all_columns_.empty()) all_columns_ = all_columns(parts_, files_);
      decimals_ = decimals_of(file, *row, columns.expected, *options_);
    }
    if (task_ == Task::kUnpaired && !columns.verdict.empty())
      columns.verdict_names = table->class_names(columns.verdict);
    if (task_ == Task::kClass)
      at_place({file.name}, [&] { builder_.set_class_names(table->class_names(columns.labels.front())); });
    for (RowNumbering numbering; row;) {
      std::vector<Row> round;
      std::vector<RowNumber> numbers;
      std::exception_ptr fault;  // Of the row after the round, and so second to any in it.
      try {
        for (size_t bytes = 0; row && round.size() < kRowsPerRound && bytes < kBytesPerRound; row = table->next()) {
          const RowNumber number = numbering.next(row->place);
          if (rows_seen_ - rows_before_ >= wanted_.begin && rows_seen_ - rows_before_ < wanted_.end) {
            bytes += round.emplace_back(*std::move(row)).bytes;
            numbers.push_back(number);
          }
          ++rows_seen_;
        }
      } catch (const InputError&) {
        fault = std::current_exception();
      }
      add(round, numbers, columns);
      if (fault) std::rethrow_exception(fault);
      const auto done = bytes_done_ + static_cast<int64_t>(table->share_read() * static_cast<double>(file.bytes));
      if (progress_) progress_->update(std::min(done, total_bytes_ - 1), counted(rows_seen_, "row"));
    }
    std::vector<std::string> notes = table->notes();
    if (!options_->sheet.empty() && file.type != FileType::kWorkbook)
      notes.emplace_back("data.sheet has no effect on a file that is no workbook");
    merge(reading_of(columns, *options_, format_, std::move(notes)), reading_);
  }

  Columns choose(const DataFile& file, const Json& first) const {
    const DataOptions& options = *options_;
    if (options.task == Task::kUnpaired) {
      if (options.train_on == TrainOn::kAll)
        throw InputError("data.train_on=all would have kto judge the prompt with its answer; remove it");
      return choose_unpaired_columns(file.name, first, options);
    }
    const bool may_be_prompts = options.task == Task::kNextToken && options.may_lack_answers;
    if (options.task != Task::kPrompts && !(may_be_prompts && holds_only_prompts(file, options)))
      return choose_columns(file.name, first, options);
    Columns columns = choose_prompt_columns(file.name, first, options);
    columns.are_lines = file.type == FileType::kText && with_lines(options, file).format == Format::kLines;
    return columns;
  }

  Task task_of(const Columns& columns) const {
    if (columns.task != Task::kAuto) return columns.task;
    if (options_->task == Task::kClass && columns.labels.size() > 1) return Task::kClasses;
    if (options_->is_labelled()) return options_->task;
    return columns.format == Format::kPreference ? Task::kPreference : Task::kNextToken;
  }

  Columns start(const DataFile& file, Row& first) {
    Columns columns{.format = Format::kText};
    if (!first.passage) {
      at_place(first.place, [&] { standardise(first, *options_); });
      columns = choose(file, first.cells);
      const bool is_all_text =
          file.type != FileType::kJson && file.type != FileType::kParquet && file.type != FileType::kArrow;
      columns.are_chosen_from_text = is_all_text && !options_->prompt.empty();
    }
    // In a mix, a key of the whole recipe need not concern every entry.
    if (!is_mix_) check_settings_apply(columns, *options_, format_);
    if (options_->task == Task::kNumber) columns.decimal_marks = decimal_marks_in(file, first, columns, *options_);
    if (!columns.holds_ids) format_.tokenizer();  // If there is none, no row is to blame.
    columns.writes_tool_calls = format_.writes_tool_calls();
    const Task task = task_of(columns);
    if (std::exchange(task_, task).value_or(task) != task) {
      if (!options_->may_lack_answers)
        throw InputError("{}: either all files must hold preferences or none; leave some out", file.name);
      throw InputError(
          "{}: either all files must have answers or none; leave some out, or set objective.answers=student",
          file.name);
    }
    if (std::exchange(targets_, columns.labels.size()).value_or(columns.labels.size()) != columns.labels.size())
      throw InputError("{}: all files must have the same number of labels; check data.label", file.name);
    builder_.start_file(file.name, task, columns);
    return columns;
  }

  // As in datasets, a row has null in the columns that only others have.
  void add_survey(Prompt& prompt) const {
    for (const std::string& name : all_columns_) prompt.row.emplace(name, nullptr);
    prompt.decimals = decimals_;
  }

  // Rows are claimed in order and a claimed row is always finished, so the first bad one is found with any threads.
  void add(std::vector<Row>& rows, std::span<const RowNumber> numbers, const Columns& columns) {
    std::vector<EncodedRow> encoded(rows.size());
    std::vector<std::exception_ptr> failures(rows.size());
    std::atomic<size_t> next = 0;
    const auto work = [&] {
      for (size_t i = next++; i < rows.size(); i = next++) {
        try {
          encoded[i] = at_place(rows[i].place, [&] { return encode_row(rows[i], columns, *options_, format_); });
          rows[i].cells = nullptr;
          if (std::optional<Prompt>& prompt = encoded[i].prompt) add_survey(*prompt);
        } catch (const std::bad_alloc&) {
          failures[i] = std::make_exception_ptr(
              InputError("{}: there is too little memory to read this row of {}; split it, or allow more",
                         rows[i].place.text(), format_bytes(static_cast<int64_t>(rows[i].bytes))));
          next = rows.size();
        } catch (...) {
          failures[i] = std::current_exception();
          next = rows.size();
        }
      }
    };
    {
      std::vector<std::jthread> workers;
      for (int64_t i = 1; i < std::min<int64_t>(threads_, std::ssize(rows)); ++i) workers.emplace_back(work);
      work();
    }
    for (size_t i = 0; const Row& row : rows) {
      if (failures[i]) std::rethrow_exception(failures[i]);
      const RowNumber number = numbers[i];
      EncodedRow& tokens = encoded[i++];
      builder_.note_size(row.bytes);
      if (row.passage) {
        builder_.add_to_text(tokens, row.passage->is_last, row.place.file);
      } else {
        const uint64_t family = row.root ? row.root->hash() : tokens.prompts != 0 ? tokens.prompts : row.place.hash();
        at_place(row.place, [&] { builder_.add(std::move(tokens), row.place, number, family); });
      }
    }
  }

  std::span<const Part> parts_;
  std::span<const std::vector<DataFile>> files_;
  const DataOptions* options_ = nullptr;
  const ChatFormat& format_;
  int threads_;
  DatasetBuilder builder_;
  Reading reading_;
  std::optional<Task> task_;
  std::optional<size_t> targets_;
  std::vector<std::string> all_columns_;  // Of a set of prompts.
  Decimals decimals_ = Decimals::kPoint;  // Of its current file.
  Split::Rows wanted_;
  size_t part_ = 0;
  bool is_mix_ = false;
  int64_t rows_before_ = 0;  // Of earlier parts.
  int64_t rows_seen_ = 0;
  int64_t total_bytes_ = 0;
  int64_t bytes_done_ = 0;
  std::optional<Progress> progress_;
};

std::vector<fs::file_time_type> times_of(std::span<const DataFile> files) {
  std::vector<fs::file_time_type> times;
  for (std::error_code gone; const DataFile& file : files) times.push_back(fs::last_write_time(file.path, gone));
  return times;
}

}  // namespace

Split::Rows rows_wanted(const Source& source, std::span<const DataFile> files, const DataOptions& options) {
  if (!source.split.is_sliced()) return {0, std::numeric_limits<int64_t>::max()};
  int64_t count = 0;
  for (const DataFile& file : files) {
    if (is_one_text(file, options)) {
      throw InputError("{} is one text, with no rows to slice; use data.format=lines, or a fraction as data.validation",
                       file.name);
    }
    for (const std::unique_ptr<Table> table = open_table(file, options); table->next();) ++count;
  }
  return source.split.rows_among(count);
}

FileSamples read_samples(std::vector<Part> parts, const ChatFormat& format, int threads) {
  std::vector<std::vector<DataFile>> files;
  std::vector<DataFile> all;
  std::vector<std::string> names;
  for (const Part& part : parts) {
    std::ranges::copy(files.emplace_back(part.source.files()), std::back_inserter(all));
    names.push_back(part.source.name());
  }
  const std::string name = fmt::format("{}", fmt::join(names, ", "));
  const std::vector<fs::file_time_type> times = times_of(all);
  bool is_new = false;
  const auto write = [&](const File& output) {
    for (is_new = false; !is_new;) {
      output.resize(0);
      SetReader reader(output, format, threads);
      try {
        reader.read(parts, files);
        is_new = true;
      } catch (const LooksLikeAlpaca&) {
        if (std::exchange(parts[reader.part()].options.prefers_alpaca, true)) throw;
      }
    }
    if (times_of(all) != times) throw InputError("{} changed while it was read; try again once it is complete", name);
  };
  FileSamples samples;
  use_cached(cache_key(parts, files, format), write, [&](const File& entry) {
    std::optional<FileSamples> found = open_sample_file(entry);
    if (!found) return false;
    samples = *std::move(found);
    return true;
  });
  if (!is_new && bytes_in(all) >= kBytesWorthProgress) log::info("the tokens of {} are in the cache", name);
  return samples;
}

}  // namespace shardtune::data
