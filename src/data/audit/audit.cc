#include "data/audit/audit.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <map>
#include <span>
#include <utility>

#include "base/quantity.h"
#include "base/wrap.h"
#include "data/audit/audited_samples.h"
#include "data/preview.h"

namespace shardtune::data {
namespace {

constexpr size_t kMostExamples = 20;
constexpr size_t kExamplesPrinted = 3;
constexpr size_t kMostVersions = 4;
constexpr size_t kMostPlaces = 10;

// An outlier lies this many times beyond the longest or the shortest tenth, and this many tokens.
constexpr int64_t kOutlierFactor = 3;
constexpr int64_t kOutlierMargin = 8;
constexpr int64_t kFewestForOutliers = 10;

// Records with the same key and value.
struct Copies {
  int64_t count = 0;
  std::vector<Record> first;
  std::string note;
};

// Records with the same key.
struct SameKey {
  int64_t count = 0;
  int64_t values = 0;
  std::vector<Copies> first;
};

// Counts the rows of one kind, and keeps the worst cases.
class Tally {
 public:
  void add(int64_t rows, double weight, std::span<const Copies> versions) {
    rows_ += rows;
    ++cases_;
    const auto origin_of = [](const Copies& copies) { return copies.first.front().origin; };
    const std::pair rank(-weight, origin_of(*std::ranges::min_element(versions, {}, origin_of)));
    if (worst_.size() == kMostExamples && rank >= worst_.rbegin()->first) return;
    std::vector<Copies>& kept = worst_.emplace(rank, std::vector(versions.begin(), versions.end()))->second;
    // Those with a note are in the order in which they are told.
    if (kept.front().note.empty()) std::ranges::sort(kept, {}, origin_of);
    if (worst_.size() > kMostExamples) worst_.erase(std::prev(worst_.end()));
  }

  int64_t rows() const { return rows_; }
  int64_t cases() const { return cases_; }

  std::vector<Finding::Example> examples(const AuditedSamples& samples) const {
    std::vector<Finding::Example> examples;
    for (const auto& [rank, versions] : worst_) {
      examples.push_back({samples.prompt_text(versions.front().first.front().index)});
      for (const Copies& copies : versions) {
        Finding::Version version{samples.answer_text(copies.first.front().index), copies.note, copies.count};
        for (const Record& record : copies.first) version.places.push_back(samples.place(record.index));
        examples.back().versions.push_back(std::move(version));
      }
    }
    return examples;
  }

 private:
  int64_t rows_ = 0;
  int64_t cases_ = 0;
  std::multimap<std::pair<double, Origin>, std::vector<Copies>> worst_;
};

void for_each_group(RecordSorter& sorter, const std::function<void(const Copies&)>& on_copies,
                    const std::function<void(SameKey&)>& on_key) {
  Copies copies;
  SameKey group;
  const auto finish = [&](bool ends_key) {
    on_copies(copies);
    group.count += copies.count;
    if (std::cmp_less(group.values++, kMostVersions)) group.first.push_back(copies);
    copies = {};
    if (!ends_key) return;
    on_key(group);
    group = {};
  };
  sorter.drain([&](const Record& record) {
    if (copies.count > 0) {
      const Record& last = copies.first.front();
      if (record.key != last.key || record.value != last.value) finish(record.key != last.key);
    }
    if (std::cmp_less(copies.count++, kMostPlaces)) copies.first.push_back(record);
  });
  if (copies.count > 0) finish(/*ends_key=*/true);
}

struct Repeats {
  Tally duplicates;
  Tally contradictions;
};

Repeats find_repeats(const AuditedSamples& samples) {
  RecordSorter sorter;
  for (int64_t index = 0; index < samples.size(); ++index) {
    if (samples.is_training_row(index)) sorter.add(samples.claim(index));
  }
  Repeats found;
  const auto on_copies = [&](const Copies& copies) {
    if (copies.count > 1) found.duplicates.add(copies.count - 1, static_cast<double>(copies.count), {&copies, 1});
  };
  for_each_group(sorter, on_copies, [&](const SameKey& group) {
    if (group.values > 1) found.contradictions.add(group.count, static_cast<double>(group.count), group.first);
  });
  return found;
}

Tally find_shared(const AuditedSamples& samples) {
  Tally shared;
  if (!samples.is_held_out(samples.size() - 1)) return shared;
  RecordSorter sorter;
  for (int64_t index = 0; index < samples.size(); ++index) sorter.add(samples.opening(index));
  const auto on_key = [&](SameKey& group) {
    if (group.values < 2) return;
    group.first[0].note = "trained on";
    group.first[1].note = "held out";
    shared.add(group.first[1].count, static_cast<double>(group.first[1].count), group.first);
  };
  for_each_group(sorter, [](const Copies& /*copies*/) {}, on_key);
  return shared;
}

// The lengths that most rows have, by one measure.
struct UsualLengths {
  UsualLengths(const AuditedSamples& samples, int64_t (AuditedSamples::*measure)(int64_t) const, const char* name)
      : length_of(measure), of(name) {
    std::map<int64_t, int64_t> counts;
    int64_t rows = 0;
    for (int64_t index = 0; index < samples.size(); ++index) {
      const int64_t length = samples.is_training_row(index) ? (samples.*measure)(index) : 0;
      if (length == 0) continue;
      ++counts[length];
      ++rows;
    }
    if (rows < kFewestForOutliers) return;
    for (int64_t shorter = 0; const auto& [length, count] : counts) {
      if (shorter <= rows / 10) low = length;
      if (shorter <= rows / 2) median = length;
      if (shorter < rows - rows / 10) high = length;
      shorter += count;
    }
  }

  static bool is_far(int64_t less, int64_t more) {
    return less > 0 && more > kOutlierFactor * less && more >= less + kOutlierMargin;
  }

  int64_t (AuditedSamples::*length_of)(int64_t) const;
  const char* of;
  int64_t low = 0;  // All three are 0 if there are too few rows to tell.
  int64_t median = 0;
  int64_t high = 0;
};

struct Outliers {
  Tally longer;
  Tally shorter;
};

// A template's own tokens can hide an odd answer in an ordinary sample, so answers are measured too.
Outliers find_outliers(const AuditedSamples& samples) {
  const std::array measures = {UsualLengths(samples, &AuditedSamples::tokens, ""),
                               UsualLengths(samples, &AuditedSamples::answer_tokens, "an answer of ")};
  Outliers found;
  for (int64_t index = 0; index < samples.size(); ++index) {
    if (!samples.is_training_row(index)) continue;
    for (const UsualLengths& usual : measures) {
      const int64_t length = (samples.*usual.length_of)(index);
      const bool is_long = UsualLengths::is_far(usual.high, length);
      if (!is_long && !UsualLengths::is_far(length, usual.low)) continue;
      const double ratio = static_cast<double>(length) / static_cast<double>(usual.median);
      const Copies row{.count = 1,
                       .first = {{.origin = samples.origin(index), .index = index}},
                       .note = fmt::format("{}{}, where {} is usual", usual.of, counted(length, "token"),
                                           format_count(usual.median))};
      (is_long ? found.longer : found.shorter).add(1, is_long ? ratio : 1 / ratio, {&row, 1});
      break;
    }
  }
  return found;
}

// What is said, and what to do.
std::pair<std::string, std::string> describe_contradictions(Task task, int64_t cases) {
  const std::string advice = "The model cannot learn both. Keep the right one, and correct or delete the others.";
  const char* const verb = cases == 1 ? "has" : "have";
  if (task == Task::kPreference) {
    return {fmt::format("{} of answers {} each side preferred", counted(cases, "pair"), verb),
            "Such rows cancel each other out. Keep the right one, or delete both if it is a tie."};
  }
  if (task == Task::kUnpaired)
    return {fmt::format("{} {} both a good and a bad label", counted(cases, "answer"), verb), advice};
  if (is_labelled(task)) return {fmt::format("{} {} different labels", counted(cases, "text"), verb), advice};
  if (task == Task::kPrompts)
    return {fmt::format("{} {} different expected answers", counted(cases, "prompt"), verb), advice};
  return {fmt::format("{} {} different answers", counted(cases, "prompt"), verb),
          "That is fine if each answer is good. If only one is right, correct or delete the others."};
}

std::string on_one_line(std::string text) {
  std::ranges::replace(text, '\n', ' ');
  return printable(text);
}

}  // namespace

std::vector<Finding> audit(const LoadedData& data) {
  const AuditedSamples samples(data);
  const auto [duplicates, contradictions] = find_repeats(samples);
  const auto [longer, shorter] = find_outliers(samples);
  const Tally shared = find_shared(samples);

  std::vector<Finding> findings;
  const auto add = [&](const char* kind, const Tally& tally, std::string text, std::string advice) {
    if (tally.rows() > 0)
      findings.push_back({kind, tally.rows(), std::move(text), std::move(advice), tally.examples(samples)});
  };
  const std::string noun = samples.task() == Task::kUnpaired ? "answer" : "row";
  const auto are = [](const Tally& tally, const std::string& what) {
    return counted(tally.rows(), what) + (tally.rows() == 1 ? " is" : " are");
  };
  const auto [text, advice] = describe_contradictions(samples.task(), contradictions.cases());
  add("contradiction", contradictions, fmt::format("{}, in {}", text, counted(contradictions.rows(), "row")), advice);
  add("shared", shared, are(shared, "held-out " + noun) + " also among those trained on",
      "The model will have seen them, so its scores will look better than it is. Delete them on one side.");
  add("duplicate", duplicates, are(duplicates, noun) + " the same as an earlier one",
      "A repeated row counts that many times, and the model may learn it by heart. Delete the copies, unless you "
      "want that.");
  add("long", longer, are(longer, noun) + " far longer than the rest",
      "Long rows cost time and memory, and weigh more than others. Check that nothing was pasted in by mistake.");
  add("short", shorter, are(shorter, noun) + " far shorter than the rest",
      "Check that they are not cut off or left unfinished. Complete or delete those that are.");
  return findings;
}

int64_t count_shared(const LoadedData& data) { return find_shared(AuditedSamples(data)).rows(); }

std::string findings_as_text(const std::vector<Finding>& findings) {
  std::string text;
  for (const Finding& finding : findings) {
    text += "\n" + wrap_words(fmt::format("{}. {}", finding.text, finding.advice), "") + "\n";
    for (const Finding::Example& example :
         std::span(finding.examples).first(std::min(finding.examples.size(), kExamplesPrinted))) {
      text += wrap_words("  " + on_one_line(example.prompt), "  ") + "\n";
      for (const Finding::Version& version : example.versions) {
        std::string line = fmt::format("    {}", fmt::join(version.places, "; "));
        if (const int64_t more = version.count - std::ssize(version.places); more > 0)
          line += fmt::format(" and {} more", format_count(more));
        if (!version.note.empty()) line += fmt::format(" ({})", version.note);
        if (!version.answer.empty()) line += ": " + version.answer;
        text += wrap_words(on_one_line(line), "      ") + "\n";
      }
    }
  }
  return text;
}

}  // namespace shardtune::data
