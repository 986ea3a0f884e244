#include "data/file_reader.h"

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
#include "data/cache_key.h"
#include "data/dataset_builder.h"
#include "data/reading.h"
#include "data/row_encoder.h"
#include "data/table.h"
#include "data/token_cache.h"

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

class SetReader {
 public:
  SetReader(const File& output, const DataOptions& options, const ChatFormat& format, int threads)
      : options_(options), format_(format), threads_(threads), builder_(output, options, format) {}

  void read(const Source& source, std::span<const DataFile> files) {
    wanted_ = rows_wanted(source, files, options_);
    total_bytes_ = bytes_in(files);
    if (total_bytes_ >= kBytesWorthProgress) progress_.emplace("tokenising", total_bytes_);
    for (const DataFile& file : files) {
      read_file(file);
      bytes_done_ += file.bytes;
    }
    if (progress_) progress_->update(total_bytes_, counted(rows_seen_, "row"));
    if (files.size() > 1) reading_.summary = counted(std::ssize(files), "file") + ", " + reading_.summary;
    builder_.finish(reading_);
  }

 private:
  void read_file(const DataFile& file) {
    const std::unique_ptr<Table> table = open_table(file, options_);
    std::optional<Row> row = table->next();
    if (!row) return;
    const Columns columns = start(file, *row);
    while (row) {
      std::vector<Row> round;
      std::exception_ptr fault;  // Of the row after the round, and so second to any in it.
      try {
        for (size_t bytes = 0; row && round.size() < kRowsPerRound && bytes < kBytesPerRound; row = table->next()) {
          if (rows_seen_ >= wanted_.begin && rows_seen_ < wanted_.end)
            bytes += round.emplace_back(*std::move(row)).bytes;
          ++rows_seen_;
        }
      } catch (const InputError&) {
        fault = std::current_exception();
      }
      add(round, columns);
      if (fault) std::rethrow_exception(fault);
      const auto done = bytes_done_ + static_cast<int64_t>(table->share_read() * static_cast<double>(file.bytes));
      if (progress_) progress_->update(std::min(done, total_bytes_ - 1), counted(rows_seen_, "row"));
    }
    merge(reading_of(columns, options_, format_, table->notes()), reading_);
  }

  Columns start(const DataFile& file, Row& first) {
    Columns columns{.format = Format::kText};
    if (!first.passage) {
      at_place(first.place, [&] { first.parsed(); });
      columns = choose_columns(file.name, first.cells, options_);
    }
    check_settings_apply(columns, options_, format_);
    if (!columns.holds_ids) format_.tokenizer();  // If there is none, no row is to blame.
    columns.writes_tool_calls = columns.format == Format::kShareGpt && format_.writes_tool_calls();
    const Task task = options_.is_labelled()                  ? options_.task
                      : columns.format == Format::kPreference ? Task::kPreference
                                                              : Task::kNextToken;
    if (std::exchange(task_, task).value_or(task) != task)
      throw InputError("{}: either all files must hold preferences or none; leave some out", file.name);
    builder_.set_task(task);
    return columns;
  }

  // Rows are claimed in order and a claimed row is always finished, so the first bad one is found with any threads.
  void add(std::vector<Row>& rows, const Columns& columns) {
    std::vector<EncodedRow> encoded(rows.size());
    std::vector<std::exception_ptr> failures(rows.size());
    std::atomic<size_t> next = 0;
    const auto work = [&] {
      for (size_t i = next++; i < rows.size(); i = next++) {
        try {
          encoded[i] = at_place(rows[i].place, [&] { return encode_row(rows[i], columns, options_, format_); });
          rows[i].cells = nullptr;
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
      EncodedRow& tokens = encoded[i++];
      if (row.passage) {
        builder_.add_to_text(tokens, row.passage->is_last, row.place.file);
      } else {
        at_place(row.place, [&] { builder_.add(std::move(tokens), [&] { return row.place.text(); }); });
      }
    }
  }

  const DataOptions& options_;
  const ChatFormat& format_;
  int threads_;
  DatasetBuilder builder_;
  Reading reading_;
  std::optional<Task> task_;
  Split::Rows wanted_;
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

FileSamples read_samples(const Source& source, const DataOptions& options, const ChatFormat& format, int threads) {
  const std::vector<DataFile> files = source.files();
  const std::vector<fs::file_time_type> times = times_of(files);
  bool is_new = false;
  const auto write = [&](const File& output) {
    is_new = true;
    try {
      SetReader(output, options, format, threads).read(source, files);
    } catch (const LooksLikeAlpaca&) {
      DataOptions alpaca = options;
      alpaca.prefers_alpaca = true;
      output.resize(0);
      SetReader(output, alpaca, format, threads).read(source, files);
    }
    if (times_of(files) != times)
      throw InputError("{} changed while it was read; try again once it is complete", source.name());
  };
  FileSamples samples;
  use_cached(cache_key(source, files, options, format), write, [&](const File& entry) {
    std::optional<FileSamples> found = open_sample_file(entry);
    if (!found) return false;
    samples = *std::move(found);
    return true;
  });
  if (!is_new && bytes_in(files) >= kBytesWorthProgress) log::info("the tokens of {} are in the cache", source.name());
  return samples;
}

}  // namespace shardtune::data
