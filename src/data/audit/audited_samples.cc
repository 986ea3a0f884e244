#include "data/audit/audited_samples.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <ranges>

#include "base/random.h"
#include "data/preview.h"
#include "data/prompt.h"
#include "data/text_tools.h"

namespace shardtune::data {
namespace {

constexpr size_t kLongestQuote = 240;
constexpr int64_t kPromptsForFrame = 1000;

struct Exchange {
  std::span<const TokenId> prompt;
  std::span<const TokenId> answer;
};

// A sample of which all or nothing is trained is all prompt.
Exchange exchange_in(Sample sample) {
  int64_t end = sample.size();
  while (end > 0 && sample.labels[end - 1] == kUntrained) --end;
  int64_t begin = end;
  while (begin > 0 && sample.labels[begin - 1] != kUntrained) --begin;
  if (begin == 0) return {sample.input_ids, {}};
  return {sample.input_ids.first(begin), sample.input_ids.subspan(begin, end - begin)};
}

// Without capitals, and with spaces only where they part two words.
uint64_t hash_of_words(std::string_view text) {
  const auto is_in_word = [](unsigned char c) { return c >= 0x80 || absl::ascii_isalnum(c); };
  std::string plain;
  plain.reserve(text.size());
  bool follows_space = false;
  for (const char c : text) {
    const bool is_space = absl::ascii_isspace(c);
    if (follows_space && is_in_word(c) && !plain.empty() && is_in_word(plain.back())) plain += ' ';
    if (!is_space) plain += absl::ascii_tolower(c);
    follows_space = is_space;
  }
  return std::hash<std::string>()(plain);
}

uint64_t hash_of_both(uint64_t first, uint64_t second) { return RandomStream(first).bits(second); }

// A long text keeps both of its ends, since a question often follows a passage.
std::string quote_of(std::string_view whole) {
  const std::string_view text = trimmed(whole);
  if (text.size() <= kLongestQuote) return std::string(text);
  const auto character_at = [&](size_t at) {
    while (at > 0 && (static_cast<unsigned char>(text[at]) & 0xC0) == 0x80) --at;
    return at;
  };
  return fmt::format("{} … {}", text.substr(0, character_at(kLongestQuote / 2)),
                     text.substr(character_at(text.size() - kLongestQuote / 2)));
}

}  // namespace

AuditedSamples::AuditedSamples(const LoadedData& data) : data_(data) {
  const std::vector<std::string>& files = data.train.files();
  names_files_ = files.size() > 1 || (data.validation && data.validation->files() != files);
  if (data.has_chats) find_frame();
}

// It is what the first prompts share, as far as it ends in a special token or a line break.
void AuditedSamples::find_frame() {
  Ids start = exchange_in(data_.train[0]).prompt;
  Ids end = start;
  const auto is_edge = [&](Ids token) {
    const std::string text = decoded(token, data_.format, /*skips_special=*/true);
    return text.empty() || text.ends_with('\n');
  };
  for (int64_t index = 1; index < std::min(size(), kPromptsForFrame); ++index) {
    const auto [set, own] = locate(index);
    const Ids prompt = exchange_in(set[own]).prompt;
    start = start.first(std::ranges::mismatch(start, prompt).in1 - start.begin());
    end = end.last(std::mismatch(end.rbegin(), end.rend(), prompt.rbegin(), prompt.rend()).first - end.rbegin());
  }
  while (!start.empty() && !is_edge(start.last(1))) start = start.first(start.size() - 1);
  while (!end.empty() && !is_edge(end.first(1))) end = end.subspan(1);
  frame_start_.assign(start.begin(), start.end());
  frame_end_.assign(end.begin(), end.end());
}

std::pair<const Dataset&, int64_t> AuditedSamples::locate(int64_t index) const {
  if (data_.validation && is_held_out(index)) return {*data_.validation, index - data_.train.size()};
  return {data_.train, index};
}

Origin AuditedSamples::origin(int64_t index) const {
  const auto [set, own] = locate(index);
  return set.origin(own);
}

bool AuditedSamples::is_training_row(int64_t index) const {
  if (is_held_out(index) && data_.resolved.has_validation_files()) return false;
  const auto [set, own] = locate(index);
  const Origin from = set.origin(own);
  if (from.number == RowNumber()) return false;
  // Both answers of a pair count, where each has become a sample.
  return task() == Task::kUnpaired || own + 1 == set.size() || set.origin(own + 1) != from;
}

uint64_t AuditedSamples::loose_hash(Ids ids) const {
  return hash_of_words(decoded(ids, data_.format, /*skips_special=*/false));
}

Record AuditedSamples::claim(int64_t index) const {
  const auto [set, own] = locate(index);
  const Exchange exchange = exchange_in(set[own]);
  Record record{.origin = set.origin(own), .index = index};
  if (task() == Task::kPreference) {
    const uint64_t chosen = loose_hash(set[own].input_ids);
    const uint64_t rejected = loose_hash(set.sequence(own, 1).input_ids);
    record.key = hash_of_both(std::min(chosen, rejected), std::max(chosen, rejected));
    record.value = chosen < rejected ? 1 : 0;
  } else if (task() == Task::kNextToken) {
    record.key = loose_hash(exchange.prompt);
    record.value = loose_hash(exchange.answer);
  } else {
    record.key = loose_hash(set[own].input_ids);
    record.value = task() == Task::kPrompts ? hash_of_words(set.prompt(own).expected)
                                            : std::hash<std::string_view>()(set.attachment(own));
  }
  return record;
}

Record AuditedSamples::opening(int64_t index) const {
  const auto [set, own] = locate(index);
  return {set.kin(own).opening, is_held_out(index) ? 1U : 0U, set.origin(own), index};
}

int64_t AuditedSamples::tokens(int64_t index) const {
  const auto [set, own] = locate(index);
  return std::max(set[own].size(), set.sequence(own, set.sequences_per_sample() - 1).size());
}

int64_t AuditedSamples::answer_tokens(int64_t index) const {
  const auto [set, own] = locate(index);
  const auto length = [](Sample sample) { return std::ssize(exchange_in(sample).answer); };
  return std::max(length(set[own]), length(set.sequence(own, set.sequences_per_sample() - 1)));
}

std::string AuditedSamples::place(int64_t index) const {
  const auto [set, own] = locate(index);
  const Origin from = set.origin(own);
  const std::string& file = set.files().at(from.file);
  const std::string number = from.number.text();
  if (number.empty()) return file;
  return names_files_ ? file + ", " + number : number;
}

std::string AuditedSamples::prompt_text(int64_t index) const {
  const auto [set, own] = locate(index);
  const Ids whole = exchange_in(set[own]).prompt;
  Ids ids = whole;
  if (whole.size() > frame_start_.size() + frame_end_.size()) {
    if (std::ranges::equal(whole.first(frame_start_.size()), frame_start_)) ids = ids.subspan(frame_start_.size());
    if (std::ranges::equal(whole.last(frame_end_.size()), frame_end_)) ids = ids.first(ids.size() - frame_end_.size());
  }
  return quote_of(decoded(ids, data_.format, /*skips_special=*/true));
}

std::string AuditedSamples::answer_text(int64_t index) const {
  const auto [set, own] = locate(index);
  const auto answer = [&](Sample sample) {
    return quote_of(decoded(exchange_in(sample).answer, data_.format, /*skips_special=*/true));
  };
  if (set.is_labelled()) return label_text(set, own);
  if (task() == Task::kPrompts) return quote_of(set.prompt(own).expected);
  if (task() == Task::kUnpaired) return fmt::format("{} (labelled {})", answer(set[own]), label_text(set, own));
  if (task() == Task::kNextToken) return answer(set[own]);
  return fmt::format("“{}” over “{}”", answer(set[own]), answer(set.sequence(own, 1)));
}

}  // namespace shardtune::data
