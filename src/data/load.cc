#include "data/load.h"

#include <algorithm>
#include <cmath>
#include <map>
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

constexpr size_t kClassesShown = 10;

std::string describe_classes(const Dataset& set) {
  std::vector<int64_t> counts(set.classes().size());
  if (counts.empty()) return "";
  for (int64_t i = 0; i < set.size(); ++i) ++counts[static_cast<size_t>(set.label(i))];
  std::string text = fmt::format(", {} classes", format_count(std::ssize(counts)));
  for (size_t i = 0; i < std::min(counts.size(), kClassesShown); ++i)
    text += fmt::format("{} {} ({})", i == 0 ? ":" : ",", excerpt(set.classes()[i]), format_count(counts[i]));
  return counts.size() > kClassesShown ? text + ", ..." : text;
}

std::string describe_size(const Dataset& set) {
  if (set.is_labelled())
    return fmt::format("{}, {}{}", counted(set.size(), "sample"), counted(set.tokens(), "token"),
                       describe_classes(set));
  return fmt::format("{}, {} ({} trained)", counted(set.size(), "sample"), counted(set.tokens(), "token"),
                     format_count(set.trained_tokens()));
}

std::string describe_reading(const Columns& columns, const ChatFormat& format) {
  std::string reading = format_name(columns.format);
  if (!columns.input.empty() && columns.input != reading) reading += " from " + excerpt(columns.input);
  if (columns.format == Format::kPreference) {
    reading += fmt::format("{} {} over {}", columns.input.empty() ? " of" : ",", excerpt(columns.answer),
                           excerpt(columns.rejected));
  } else if (!columns.answer.empty()) {
    reading += " and " + excerpt(columns.answer);
  }
  if (!columns.label.empty()) reading += ", labelled by " + excerpt(columns.label);
  for (size_t i = 0; i < std::min(columns.ignored.size(), kIgnoredColumnsShown); ++i) {
    reading += (i == 0 ? ", ignoring " : ", ") + excerpt(columns.ignored[i]);
  }
  if (columns.ignored.size() > kIgnoredColumnsShown) reading += ", ...";
  const bool is_chat = columns.format != Format::kText && !columns.holds_ids;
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
  const bool has_answers = file.columns.format != Format::kText && file.columns.label.empty();
  note("skipped", counts.empty_answer, has_answers ? "with an empty answer" : "with no text");
  note("skipped", counts.no_label, "with no label");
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

void check_classes(const FileSamples& train, const DataOptions& options) {
  const Dataset& set = train.dataset;
  if (set.task() != Task::kClass) return;
  const int64_t classes = std::ssize(set.classes());
  if (classes == 1) {
    throw InputError("{}: every {} is {}, so there is nothing to tell apart; name another column with data.label",
                     options.train, excerpt(train.columns.label), excerpt(set.classes().front()));
  }
  if (classes > static_cast<int64_t>(kClassesShown) && 2 * classes > set.size() && options.classes.empty()) {
    log::warn("most classes have one sample; check data.label, or for numbers use objective.name=regression");
  }
  std::map<std::string, std::string> spellings;
  for (const std::string& name : set.classes()) {
    const auto [other, is_new] = spellings.emplace(lower_case(name.substr(0, name.find_last_not_of('.') + 1)), name);
    if (!is_new)
      log::warn("{} and {} are two classes; if one is meant, spell them alike", excerpt(other->second), excerpt(name));
  }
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
  if (train.label == validation.label) options.label = train.label;
  if (train.format != validation.format) return options;
  options.format = train.format;
  if (train.format == Format::kPromptAnswer || train.format == Format::kPreference) {
    if (train.rejected == validation.rejected) options.rejected = train.rejected;
    if (train.input == validation.input) options.prompt = train.input;
    if (train.answer == validation.answer) options.answer = train.answer;
  }
  return options;
}

}  // namespace

LoadedData load_data(const DataOptions& options, const ChatFormat& format, uint64_t seed, int threads) {
  if (options.train.empty()) throw InputError("data.train is not set; add data.train=FILE");
  DataOptions alike = options;
  alike.classes.clear();
  FileSamples train = read_nonempty(options.train, alike, format, threads);
  train.dataset.adopt_classes(options.classes);
  LoadedData data;
  if (options.validation_fraction > 0) data.validation = hold_out(train.dataset, options, seed);
  log_summary("train: ", options.train, train, options, format);
  check_classes(train, options);
  if (data.validation) log::info("validation: held out {}", describe_size(*data.validation));

  Columns validation_columns = train.columns;
  if (!options.validation.empty()) {
    alike.task = train.dataset.task();
    alike.classes = train.dataset.classes();
    FileSamples validation = read_nonempty(options.validation, alike, format, threads);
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
