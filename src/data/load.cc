#include "data/load.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <string>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/log.h"
#include "base/quantity.h"
#include "base/wrap.h"
#include "data/encode/built_in_templates.h"
#include "data/file_reader.h"
#include "data/schema/labels.h"
#include "data/store/hold_out.h"
#include "data/store/sample_order.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

constexpr size_t kClassesShown = 10;

std::string describe_classes(const Dataset& set) {
  std::vector<int64_t> counts(set.classes().size());
  if (counts.empty() || set.task() == Task::kNumber) return "";
  for (int64_t i = 0; i < set.size(); ++i) {
    const std::vector<float> targets = set.targets(i);
    if (set.task() == Task::kClass) ++counts[static_cast<size_t>(targets.front())];
    for (size_t k = 0; set.task() == Task::kClasses && k < targets.size(); ++k) counts[k] += targets[k] > 0 ? 1 : 0;
  }
  std::string text = fmt::format(", {} classes", format_count(std::ssize(counts)));
  for (size_t i = 0; i < std::min(counts.size(), kClassesShown); ++i)
    text += fmt::format("{} {} ({})", i == 0 ? ":" : ",", excerpt(set.classes()[i]), format_count(counts[i]));
  return counts.size() > kClassesShown ? text + ", ..." : text;
}

int64_t count_desirable(const Dataset& set) {
  int64_t count = 0;
  for (int64_t i = 0; i < set.size(); ++i) count += set.targets(i).front() > 0 ? 1 : 0;
  return count;
}

std::string describe_size(const Dataset& set) {
  if (set.task() == Task::kPrompts)
    return fmt::format("{}, {}", counted(set.size(), "prompt"), counted(set.tokens(), "token"));
  if (set.task() == Task::kUnpaired) {
    const int64_t good = count_desirable(set);
    return fmt::format("{} ({} good, {} bad), {} ({} trained)", counted(set.size(), "sample"), format_count(good),
                       format_count(set.size() - good), counted(set.tokens(), "token"),
                       format_count(set.trained_tokens()));
  }
  if (set.is_labelled())
    return fmt::format("{}, {}{}", counted(set.size(), "sample"), counted(set.tokens(), "token"),
                       describe_classes(set));
  return fmt::format("{}, {} ({} trained)", counted(set.size(), "sample"), counted(set.tokens(), "token"),
                     format_count(set.trained_tokens()));
}

// Each note starts with "; ".
std::string describe_rows(const FileSamples& file, const DataOptions& options) {
  std::string notes;
  const auto note = [&](std::string_view verb, int64_t rows, std::string_view why) {
    if (rows > 0) notes += fmt::format("; {} {}{}{}", verb, counted(rows, "row"), why.empty() ? "" : " ", why);
  };
  const RowCounts& counts = file.dataset.row_counts();
  const std::string limit = options.max_length
                                ? fmt::format("data.max_length={}", *options.max_length)
                                : fmt::format("the model's context of {} tokens", format_count(options.context));
  note("cut", counts.cut, "at " + limit);
  const bool has_answers =
      file.reading.format != Format::kText && file.reading.format != Format::kLines && !file.dataset.is_labelled();
  note("skipped", counts.empty_answer, has_answers ? "with an empty answer" : "with no text");
  note("skipped", counts.bad_answer, "with an answer that is labelled as bad");
  note("skipped", counts.equal_sides, "whose two answers are the same within " + limit);
  note("skipped", counts.no_label, "with no label");
  note("skipped", counts.answer_cut_off, "with nothing left to train within " + limit);
  note("skipped", counts.nothing_to_train, "with nothing to train");
  note("skipped", counts.no_prompt, "with no prompt");
  note("skipped", counts.long_prompt,
       options.max_length && *options.max_length < options.context
           ? "with a prompt longer than " + limit
           : fmt::format("with a prompt that fills the model's context of {} tokens", format_count(options.context)));
  if (counts.no_expected < file.dataset.size()) note("kept", counts.no_expected, "with no expected answer");
  note("put the context before the prompt of", counts.with_context, "");
  note("split", counts.split, "into several samples");
  note("kept", counts.empty_prompt, "with an empty prompt");
  note("wrote the tools and calls of", counts.tool_calls_as_text,
       "as plain text, as the template has no place for them");
  for (const std::string& other : file.reading.notes) notes += "; " + other;
  return notes;
}

FileSamples read_nonempty(const DataOptions& options, bool is_validation, const ChatFormat& format, int threads) {
  const Source source = is_validation ? Source::of_validation(options) : Source::of_training(options);
  FileSamples file = read_samples(is_validation ? validation_parts(options) : training_parts(options), format, threads);
  const RowCounts& counts = file.dataset.row_counts();
  if (file.dataset.size() > 0) return file;
  if (counts.skipped() == 0) throw InputError("{} is empty: it has no rows; give a file with samples", source.name());
  const bool fills_context = counts.long_prompt > 0 && options.length_limit() >= options.context;
  const bool is_too_long = counts.answer_cut_off + counts.equal_sides + counts.long_prompt > 0;
  throw InputError("{} has no usable row{}; {}", source.name(), describe_rows(file, options),
                   fills_context ? "shorten the prompts"
                   : is_too_long ? "raise data.max_length"
                                 : "check the file and the choice of columns");
}

void log_summary(std::string_view label, const Source& source, const FileSamples& file, const DataOptions& options) {
  log::summary("{}{} ({}): {}{}", label, source.name(), file.reading.summary, describe_size(file.dataset),
               describe_rows(file, options));
}

void check_classes(const FileSamples& train, const DataOptions& options) {
  const Dataset& set = train.dataset;
  if (set.task() != Task::kClass) return;
  const int64_t classes = std::ssize(set.classes());
  if (classes == 1) {
    throw InputError("{}: every {} is {}, so there is nothing to tell apart; name another column with data.label",
                     Source::of_training(options).name(),
                     excerpt(train.reading.labels.empty() ? "label" : train.reading.labels.front()),
                     excerpt(set.classes().front()));
  }
  if (classes > static_cast<int64_t>(kClassesShown) && 2 * classes > set.size() && options.classes.empty()) {
    log::warn("most classes have one sample; check data.label, or for numbers use objective.name=regression");
  }
}

// KTO can learn from one kind of answer alone, but not if the file meant to have both.
void check_verdicts(const Dataset& set, const DataOptions& options) {
  if (set.task() != Task::kUnpaired) return;
  const int64_t good = count_desirable(set);
  if (good > 0 && good < set.size()) return;
  const RowCounts& counts = set.row_counts();
  const auto [present, missing] = good > 0 ? std::pair("good", "bad") : std::pair("bad", "good");
  const std::string name = Source::of_training(options).name();
  if (const int64_t lost = good > 0 ? counts.undesirable : counts.desirable; lost > 0) {
    throw InputError(
        "{} has {} labelled as {}, but none is left to train on, as each was skipped or held out; check "
        "data.max_length, data.skip_empty and data.validation",
        name, counted(lost, "answer"), missing);
  }
  if (counts.no_label > 0) {
    throw InputError("{} has no answer labelled as {}, and {} with no label; label those as {}, or remove them", name,
                     missing, counted(counts.no_label, "row"), missing);
  }
  log::warn("every answer in {} is labelled as {}; kto learns best from both kinds", name, present);
}

void log_mix(const Dataset& set, const DataOptions& options) {
  for (size_t i = 0; i < options.mix.size(); ++i) {
    const int64_t size = set.part_sizes()[i];
    log::info("  {}: {}, {} in an epoch", options.train[i], counted(size, "sample"),
              format_count(samples_in_epoch(size, options.mix[i].weight)));
  }
}

// Moves a random share of `train` into the returned set. Both keep file order.
Dataset hold_out(Dataset& train, const DataOptions& options, uint64_t seed) {
  const std::function<bool(int64_t)> is_held = choose_held_out(train, options, seed);
  if (!is_held) {
    throw InputError("{} has only 1 {}, too few to hold out data.validation={}; add rows, or set it to none",
                     Source::of_training(options).name(), train.size() == 1 ? "sample" : "chat",
                     options.validation_fraction);
  }
  Dataset validation = train.select(is_held).compacted();
  train = train.select(std::not_fn(is_held));
  return validation;
}

// Chains change only once it is known which are held out, as no training sample may take a row of those.
void augment_chains(Dataset& train, const std::optional<Dataset>& held, DataOptions options, const ChatFormat& format,
                    uint64_t seed, int threads) {
  const auto augments = [](const Part& part) { return part.options.skip_parent + part.options.random_parent > 0; };
  if (std::ranges::none_of(training_parts(options), augments)) return;
  options.chain_seed = seed;
  for (int64_t i = 0; held && i < held->size(); ++i) options.held_out.push_back(held->kin(i).family);
  std::ranges::sort(options.held_out);
  const Dataset all = read_nonempty(options, /*is_validation=*/false, format, threads).dataset;
  train =
      all.select([&](int64_t index) { return !std::ranges::binary_search(options.held_out, all.kin(index).family); });
}

void name_labels(const std::vector<std::string>& columns, DataOptions& options) {
  options.label = columns.front();
  options.more_labels.assign(columns.begin() + 1, columns.end());
}

// The format and columns are shared by both files, so they stay on `auto` if the two are read differently.
DataOptions resolve(DataOptions options, const Reading& train, const Reading& validation, const ChatFormat& format) {
  if (!format.has_template() && !format.lacks_template() && format.default_system().empty())
    options.chat_template = "none";
  if (!format.date().empty()) options.date = format.date();
  if (options.date != format.date()) log::warn("data.date has no effect, as no template writes the date");
  if (!options.mix.empty() || !options.validation_mix.empty()) {
    if (options.label.empty() && train.labels.size() > 1) name_labels(train.labels, options);
    if (train.format == validation.format && options.format == Format::kAuto) options.format = train.format;
    return options;
  }
  if (train.labels == validation.labels && !train.labels.empty()) name_labels(train.labels, options);
  if (train.format != validation.format) return options;
  options.format = train.format;
  if (train.format == Format::kPromptAnswer || train.format == Format::kPreference) {
    if (train.rejected == validation.rejected && !train.rejected.empty()) options.rejected = train.rejected;
    if (train.prompt == validation.prompt && !train.prompt.empty()) options.prompt = train.prompt;
    if (train.answer == validation.answer && !train.answer.empty()) options.answer = train.answer;
  }
  return options;
}

}  // namespace

LoadedData load_data(const DataOptions& options, const ChatFormat& given, uint64_t seed, int threads) {
  const ChatFormat format = given.for_chats();
  const Source source = Source::of_training(options);
  const Source validation_source = Source::of_validation(options);
  if (options.validation_fraction > 0 && options.has_validation_files())
    throw InputError("data.validation is a fraction, and data.validation_split names other rows; remove one");
  DataOptions alike = options;
  if (options.task == Task::kClass) alike.classes.clear();
  FileSamples train = read_nonempty(alike, /*is_validation=*/false, format, threads);
  // A head that calls its classes otherwise keeps its names, and takes the files' numbers as they are.
  if (options.classes.empty() || has_classes(options.classes, train.reading.class_names))
    train.dataset.adopt_classes(train.reading.class_names);
  train.dataset.adopt_classes(options.classes);
  const std::string system = options.default_system.empty() ? train.dataset.shared_system() : "";

  const std::optional<bool> thinking = options.thinking ? options.thinking : train.dataset.shared_thinking();
  std::optional<FileSamples> validation;
  if (options.has_validation_files()) {
    alike.task = train.dataset.task();
    alike.may_lack_answers = false;
    alike.classes = train.dataset.classes();
    alike.prefers_alpaca = train.reading.format == Format::kAlpaca;
    DataOptions lenient = alike;
    lenient.may_lack_context = true;
    validation = read_nonempty(lenient, /*is_validation=*/true,
                               format.with_default_system(system).with_thinking(thinking), threads);
    // One input in either set makes all instructions Alpaca's.
    if (validation->reading.format == Format::kAlpaca && !std::exchange(alike.prefers_alpaca, true))
      train = read_nonempty(alike, /*is_validation=*/false, format, threads);
  }

  const bool has_chats = train.reading.has_chats || (validation && validation->reading.has_chats);
  LoadedData data{.format = (has_chats ? format : given).with_default_system(system), .has_chats = has_chats};
  data.resolved = resolve(options, train.reading, validation ? validation->reading : train.reading, data.format);
  // With its columns named, a prompt would lose its context.
  if (train.dataset.row_counts().with_context + (validation ? validation->dataset.row_counts().with_context : 0) > 0)
    data.resolved.prompt = options.prompt;
  data.resolved.thinking = thinking;
  data.format = data.format.with_thinking(thinking);
  if (!system.empty()) data.resolved.default_system = escaped(system);
  if (given.lacks_template() && !data.format.lacks_template()) {
    data.resolved.chat_template = kPlainName;
    log::summary("the model has no chat template, so it gets a plain one; data.template=chatml is another");
  }
  if (options.validation_fraction > 0) data.validation = hold_out(train.dataset, options, seed);
  augment_chains(train.dataset, data.validation, alike, format, seed, threads);
  if (const std::vector<std::string> missing = format.missing_tokens(); !missing.empty())
    log::warn("the tokenizer lacks {}, which data.template therefore writes as text", fmt::join(missing, ", "));
  log_summary("train: ", source, train, options);
  log_mix(train.dataset, options);
  check_classes(train, options);
  check_verdicts(train.dataset, options);
  if (data.validation) log::summary("validation: held out {}", describe_size(*data.validation));
  if (validation) {
    log_summary("validation: ", validation_source, *validation, options);
    data.validation = std::move(validation->dataset);
  }
  data.train = std::move(train.dataset);
  return data;
}

Dataset load_validation(const DataOptions& options, const ChatFormat& format, int threads) {
  const Source source = Source::of_validation(options);
  FileSamples samples = read_nonempty(options, /*is_validation=*/true, format.for_chats(), threads);
  log_summary("", source, samples, options);
  return std::move(samples.dataset);
}

}  // namespace shardtune::data
