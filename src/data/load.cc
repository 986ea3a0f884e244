#include "data/load.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "base/quantity.h"
#include "data/file_reader.h"
#include "data/sample_order.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

constexpr size_t kIgnoredColumnsShown = 6;

std::string describe_size(const Dataset& set) {
  return fmt::format("{}, {} ({} trained)", counted(set.size(), "sample"), counted(set.tokens(), "token"),
                     format_count(set.trained_tokens()));
}

std::string describe_reading(const Columns& columns, const ChatFormat& format) {
  std::string reading = format_name(columns.format);
  if (!columns.input.empty() && columns.input != reading) reading += " from " + excerpt(columns.input);
  if (!columns.answer.empty()) reading += " and " + excerpt(columns.answer);
  for (size_t i = 0; i < std::min(columns.ignored.size(), kIgnoredColumnsShown); ++i) {
    reading += (i == 0 ? ", ignoring " : ", ") + excerpt(columns.ignored[i]);
  }
  if (columns.ignored.size() > kIgnoredColumnsShown) reading += ", ...";
  const bool is_chat = columns.format == Format::kPromptAnswer || columns.format == Format::kMessages;
  return is_chat && !format.has_template() ? reading + "; no chat template" : reading;
}

// Each note starts with "; ".
std::string describe_rows(const FileSamples& file, int64_t max_length) {
  std::string notes;
  const auto note = [&](std::string_view verb, int64_t rows, std::string_view why) {
    if (rows > 0) notes += fmt::format("; {} {} {}", verb, counted(rows, "row"), why);
  };
  const RowCounts& counts = file.dataset.row_counts();
  const std::string limit = fmt::format("data.max_length={}", max_length);
  note("cut", counts.cut, "at " + limit);
  note("skipped", counts.empty_answer, file.columns.format == Format::kText ? "with no text" : "with an empty answer");
  note("skipped", counts.answer_cut_off, "with nothing left to train within " + limit);
  note("skipped", counts.nothing_to_train, "with nothing to train");
  note("kept", counts.empty_prompt, "with an empty prompt");
  return notes;
}

FileSamples read_nonempty(const fs::path& path, const DataOptions& options, const ChatFormat& format, int threads) {
  FileSamples file = read_samples(path, options, format, threads);
  const RowCounts& counts = file.dataset.row_counts();
  if (counts.lost_tool_calls > 0) {
    log::warn("{}: the chat template leaves out the tool calls in {}; set data.template to one that writes them",
              path.string(), counted(counts.lost_tool_calls, "row"));
  }
  if (file.dataset.size() > 0) return file;
  if (counts.skipped() == 0) throw InputError("{} is empty: it has no rows; give a file with samples", path.string());
  throw InputError("{} has no usable row{}; {}", path.string(), describe_rows(file, options.max_length),
                   counts.answer_cut_off > 0 ? "raise data.max_length" : "check the file and the choice of columns");
}

void log_summary(std::string_view label, const fs::path& path, const FileSamples& file, const DataOptions& options,
                 const ChatFormat& format) {
  log::info("{}{} ({}): {}{}", label, path.string(), describe_reading(file.columns, format),
            describe_size(file.dataset), describe_rows(file, options.max_length));
}

// Moves a random share of `train` into the returned set. Both keep file order.
Dataset hold_out(Dataset& train, const DataOptions& options, uint64_t seed) {
  const int64_t count = train.size();
  if (count < 2) {
    throw InputError("{} has only 1 sample, too few to hold out data.validation={}; add rows, or set it to none",
                     options.train, options.validation_fraction);
  }
  const int64_t share = std::llround(options.validation_fraction * static_cast<double>(count));
  const int64_t held_count = std::clamp<int64_t>(share, 1, count - 1);
  const RandomStream random = RandomStream(seed).at("validation split");
  std::vector<int64_t> held;
  std::vector<int64_t> kept;
  for (int64_t i = 0; i < count; ++i) (permuted_index(i, count, random) < held_count ? held : kept).push_back(i);
  Dataset validation = train.select(held);
  train = train.select(kept);
  return validation;
}

// The format and columns are shared by both files, so they stay on `auto` if the two are read differently.
DataOptions resolve(DataOptions options, const Columns& train, const Columns& validation, const ChatFormat& format) {
  if (!format.has_template()) options.chat_template = "none";
  if (train.format != validation.format) return options;
  options.format = train.format;
  if (train.format == Format::kPromptAnswer) {
    if (train.input == validation.input) options.prompt = train.input;
    if (train.answer == validation.answer) options.answer = train.answer;
  }
  return options;
}

}  // namespace

LoadedData load_data(const DataOptions& options, const ChatFormat& format, uint64_t seed, int threads) {
  if (options.train.empty()) throw InputError("data.train is not set; add data.train=FILE");
  FileSamples train = read_nonempty(options.train, options, format, threads);
  LoadedData data;
  if (options.validation_fraction > 0) data.validation = hold_out(train.dataset, options, seed);
  log_summary("train: ", options.train, train, options, format);
  if (data.validation) log::info("validation: held out {}", describe_size(*data.validation));

  Columns validation_columns = train.columns;
  if (!options.validation.empty()) {
    FileSamples validation = read_nonempty(options.validation, options, format, threads);
    log_summary("validation: ", options.validation, validation, options, format);
    data.validation = std::move(validation.dataset);
    validation_columns = validation.columns;
  }
  data.resolved = resolve(options, train.columns, validation_columns, format);
  data.train = std::move(train.dataset);
  return data;
}

Dataset load_file(const fs::path& file, const DataOptions& options, const ChatFormat& format, int threads) {
  FileSamples samples = read_nonempty(file, options, format, threads);
  log_summary("", file, samples, options, format);
  return std::move(samples.dataset);
}

}  // namespace shardtune::data
