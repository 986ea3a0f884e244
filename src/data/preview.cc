#include "data/preview.h"

#include <fmt/ranges.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <string>

#include "base/environment.h"
#include "base/error.h"
#include "base/quantity.h"
#include "data/prompt.h"
#include "data/store/statistics.h"

namespace shardtune::data {
namespace {

constexpr int64_t kSamplesPrinted = 3;

struct Marks {
  std::string_view open;
  std::string_view close;
};

void check_written(bool written) {
  if (!written) throw RunError("cannot print the samples: {}", std::strerror(errno));
}

void write(std::string_view text, std::FILE* out) {
  check_written(std::fwrite(text.data(), 1, text.size(), out) == text.size());
}

std::string marked_text(Sample sample, const ChatFormat& format, Marks marks) {
  std::string text;
  for (const TextPart& part : text_parts(sample, format))
    text +=
        part.is_trained ? fmt::format("{}{}{}", marks.open, printable(part.text), marks.close) : printable(part.text);
  return text;
}

std::string prompt_fields(const Prompt& prompt) {
  const auto spelt = [](const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); };
  return fmt::format(R"(,"prompt":{},"expected":{},"row":{})", spelt(prompt.prompt), spelt(prompt.expected),
                     spelt(prompt.row));
}

// What a sample's heading says after its length.
std::string describe_sample(const Dataset& dataset, int64_t index, Sample sample, Marks marks) {
  if (dataset.task() == Task::kPrompts) return printable(dataset.prompt(index).place);
  if (dataset.is_labelled())
    return fmt::format("label {}{}{}", marks.open, printable(label_text(dataset, index)), marks.close);
  const std::string trained = format_count(sample.trained_tokens()) + " trained";
  return dataset.task() == Task::kUnpaired ? fmt::format("{}, labelled {}", trained, label_text(dataset, index))
                                           : trained;
}

}  // namespace

std::string printable(std::string_view text) {
  std::string shown;
  for (const char c : text) {
    const bool is_control = (c >= 0 && c < ' ' && c != '\n' && c != '\t') || c == '\x7f';
    shown += is_control ? fmt::format("\\x{:02x}", c) : std::string(1, c);
  }
  return shown;
}

std::string decoded(std::span<const TokenId> ids, const ChatFormat& format, bool skips_special) {
  const auto is_known = [&](TokenId id) { return id < format.tokenizer().size(); };
  if (format.has_tokenizer() && std::ranges::all_of(ids, is_known))
    return format.tokenizer().decode(ids, skips_special);
  return fmt::format("{}", fmt::join(ids, " "));
}

std::vector<TextPart> text_parts(Sample sample, const ChatFormat& format) {
  const auto is_trained = [&](int64_t i) { return i > 0 && sample.labels[i] != kUntrained; };
  std::vector<TextPart> parts;
  std::string so_far;
  for (int64_t begin = 0, end = 0; begin < sample.size(); begin = end) {
    while (end < sample.size() && is_trained(end) == is_trained(begin)) ++end;
    // Decoded from the sample's start, as a decoder may drop the space that a text begins with.
    const std::string longer = decoded(sample.input_ids.first(end), format, /*skips_special=*/false);
    parts.push_back({{std::ranges::mismatch(longer, so_far).in1, longer.end()}, is_trained(begin)});
    so_far = longer;
  }
  return parts;
}

std::string label_text(const Dataset& dataset, int64_t index) {
  const std::vector<float> targets = dataset.targets(index);
  if (dataset.task() == Task::kUnpaired) return targets.front() > 0 ? "good" : "bad";
  if (dataset.task() == Task::kNumber) return fmt::format("{}", fmt::join(targets, ", "));
  if (dataset.task() == Task::kClass) return dataset.classes()[static_cast<size_t>(targets.front())];
  std::vector<std::string> names;
  for (size_t i = 0; i < targets.size(); ++i) {
    if (targets[i] > 0) names.push_back(dataset.classes()[i]);
  }
  return fmt::format("{}", fmt::join(names, ", "));
}

void print_samples_as_json(const Dataset& dataset, std::FILE* out) {
  const auto fields = [](Sample sample, std::string_view prefix) {
    return fmt::format(R"("{0}input_ids":[{1}],"{0}labels":[{2}])", prefix, fmt::join(sample.input_ids, ","),
                       fmt::join(sample.labels, ","));
  };
  for (int64_t i = 0; i < dataset.size(); ++i) {
    std::string line = fields(dataset[i], "");
    if (dataset.task() == Task::kPreference) line += "," + fields(dataset.sequence(i, 1), "rejected_");
    const std::vector<float> targets = dataset.targets(i);
    if (targets.size() == 1) line += fmt::format(R"(,"label":{})", targets.front());
    if (targets.size() > 1) line += fmt::format(R"(,"label":[{}])", fmt::join(targets, ","));
    if (dataset.task() == Task::kPrompts) line += prompt_fields(dataset.prompt(i));
    write("{" + line + "}\n", out);
  }
  check_written(std::fflush(out) == 0);
}

void print_preview(const Dataset& dataset, const ChatFormat& format, std::string_view ending, std::FILE* out) {
  const bool colour = isatty(fileno(out)) != 0 && !environment_variable("NO_COLOR");
  const Marks marks = colour ? Marks{"\033[32m", "\033[0m"} : Marks{"⟦", "⟧"};
  const bool has_prompts = dataset.task() == Task::kPrompts;
  write(has_prompts ? "The model completes each prompt, and is trained on what it writes.\n"
                    : fmt::format("Trained text is shown {}like this{}.\n", marks.open, marks.close),
        out);
  for (int64_t i = 0; i < std::min(kSamplesPrinted, dataset.size()); ++i) {
    for (int64_t which = 0; which < dataset.sequences_per_sample(); ++which) {
      const Sample sample = dataset.sequence(i, which);
      const char* const side = dataset.task() != Task::kPreference ? "" : which == 0 ? ", chosen" : ", rejected";
      const std::string text = marked_text(sample, format, marks);
      write(fmt::format("\n--- sample {} of {}{}: {}, {} ---\n{}{}", i + 1, format_count(dataset.size()), side,
                        counted(sample.size(), "token"), describe_sample(dataset, i, sample, marks), text,
                        text.ends_with('\n') ? "" : "\n"),
            out);
    }
    if (const std::string expected = has_prompts ? dataset.prompt(i).expected : ""; !expected.empty())
      write(fmt::format("--- expected answer ---\n{}\n", printable(expected)), out);
  }
  write("\n" + length_histogram(dataset), out);
  write(ending, out);
  check_written(std::fflush(out) == 0);
}

}  // namespace shardtune::data
