#include "data/file_reader.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <optional>
#include <thread>
#include <utility>

#include "base/error.h"
#include "base/json.h"
#include "base/progress.h"
#include "base/quantity.h"
#include "data/dataset_builder.h"
#include "data/row_encoder.h"
#include "data/table.h"
#include "data/text_file.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

constexpr int64_t kRowsPerRound = 2048;  // Bounds the memory of rows that are tokenised but not yet cut.
constexpr int64_t kRowsWorthProgress = 20000;

// Runs `action`, and puts the place before the message of any InputError.
template <typename Place, typename Action>
auto at_place(const Place& place, const Action& action) {
  try {
    return action();
  } catch (const InputError& error) {
    throw InputError("{}: {}", place(), error.what());
  }
}

// Rows are claimed in order and a claimed row is always finished, so the first bad one is found with any threads.
std::vector<EncodedRow> encode_rows(const Table& table, int64_t begin, int64_t count, const Columns& columns,
                                    const ChatFormat& format, int threads) {
  std::vector<EncodedRow> rows(count);
  std::vector<std::exception_ptr> failures(count);
  std::atomic<int64_t> next = 0;
  const auto work = [&] {
    for (int64_t i = next++; i < count; i = next++) {
      try {
        rows[i] = at_place([&] { return table.place(begin + i); },
                           [&] { return encode_row(table.row(begin + i), columns, format); });
      } catch (...) {
        failures[i] = std::current_exception();
        next = count;
      }
    }
  };
  {
    std::vector<std::jthread> workers;
    for (int64_t i = 1; i < std::min<int64_t>(threads, count); ++i) workers.emplace_back(work);
    work();
  }
  for (const std::exception_ptr& failure : failures) {
    if (failure) std::rethrow_exception(failure);
  }
  return rows;
}

FileSamples read_table(const fs::path& file, const Table& table, const DataOptions& options, const ChatFormat& format,
                       int threads) {
  if (table.size() == 0) return {};
  const Json first_row = at_place([&] { return table.place(0); }, [&] { return table.row(0); });
  const Columns columns = choose_columns(file, first_row, options);
  if (!columns.holds_ids) format.tokenizer();  // If there is none, no row is to blame.

  std::optional<Progress> progress;
  if (table.size() >= kRowsWorthProgress) progress.emplace("tokenising", table.size());
  const Task task = options.is_labelled()                   ? options.task
                    : columns.format == Format::kPreference ? Task::kPreference
                                                            : Task::kNextToken;
  DatasetBuilder builder(options, task);
  for (int64_t index = 0; index < table.size();) {
    const int64_t count = std::min(kRowsPerRound, table.size() - index);
    for (const EncodedRow& row : encode_rows(table, index, count, columns, format, threads)) {
      if (row.lost_tool_calls) ++builder.counts().lost_tool_calls;
      std::vector sequences = {row.tokens.view()};
      if (task == Task::kPreference) sequences.push_back(row.rejected.view());
      const auto place = [&] { return table.place(index); };
      if (row.has_empty_answer) {
        ++builder.counts().empty_answer;
      } else if (options.is_labelled() && row.label.empty()) {
        ++builder.counts().no_label;
      } else if (at_place(place, [&] { return builder.add(sequences, place, row.label); }) && row.has_empty_prompt) {
        ++builder.counts().empty_prompt;
      }
      ++index;
    }
    if (progress) progress->update(index, counted(index, "row"));
  }
  return {std::move(builder).finish(), columns};
}

// The file is tokenised as one text, so that no token depends on where a piece ends.
FileSamples read_plain_text(const fs::path& file, const DataOptions& options, const ChatFormat& format) {
  if ((options.format != Format::kAuto && options.format != Format::kText) || !options.prompt.empty() ||
      !options.answer.empty()) {
    throw InputError(
        "{} is plain text and has no columns; remove data.format, data.prompt and data.answer, or give "
        "a .jsonl or .csv file",
        file.string());
  }
  if (options.is_labelled() || options.task == Task::kPreference || !options.label.empty() ||
      !options.rejected.empty()) {
    throw InputError("{} is plain text, with no labels or rejected answers; give a .jsonl or .csv file", file.string());
  }
  const std::string contents = read_text_file(file);
  std::string_view rest = contents;
  for (int64_t line = 1; !rest.empty(); ++line) {
    if (!is_utf8(take_line(rest))) throw InputError("{}: {}", place_in(file, line), kNotUtf8);
  }
  if (is_blank(contents)) return {};

  const LabelledTokens tokens = at_place([&] { return file.string(); }, [&] { return format.encode_text(contents); });
  DatasetBuilder builder(options, Task::kNextToken);
  for (int64_t begin = 0; begin < tokens.view().size(); begin += options.max_length) {
    builder.add({tokens.view().slice(begin, options.max_length)},
                [&] { return fmt::format("{}, piece {}", file.string(), begin / options.max_length + 1); });
  }
  return {std::move(builder).finish(), {.format = Format::kText}};
}

}  // namespace

FileSamples read_samples(const fs::path& file, const DataOptions& options, const ChatFormat& format, int threads) {
  const std::string type = lower_case(file.extension().string());
  if (type == ".txt") return read_plain_text(file, options, format);
  if (type == ".csv") return read_table(file, *read_csv_table(file), options, format, threads);
  if (type == ".jsonl" || type == ".ndjson" || type == ".json") {
    return read_table(file, *read_json_table(file), options, format, threads);
  }
  const File opened(file, File::Mode::kRead);  // That it is missing, or a folder, matters more than its type.
  throw InputError("{}: {} are not supported; give an uncompressed .jsonl, .json, .csv or .txt file", file.string(),
                   type.empty() ? "files without an extension" : type + " files");
}

}  // namespace shardtune::data
