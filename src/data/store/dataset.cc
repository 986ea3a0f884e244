#include "data/store/dataset.h"

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "data/schema/labels.h"
#include "data/scratch_file.h"
#include "data/store/prompt_record.h"

namespace shardtune::data {
namespace {

constexpr int64_t kEntryBytes = sizeof(Dataset::Entry);
constexpr int64_t kTokenBytes = 2 * sizeof(TokenId);
constexpr int64_t kTokenWindowBytes = int64_t{16} << 20;
// Smaller, since every part of a split has an index of its own.
constexpr int64_t kIndexWindowBytes = int64_t{4} << 20;

}  // namespace

Dataset::Dataset(Facts facts, const File& file, int64_t index_begin, int64_t index_end)
    : facts_(std::move(facts)), storage_(std::make_shared<MappedFile>(file, kTokenWindowBytes)) {
  use_index(file, index_begin, index_end);
}

void Dataset::use_index(const File& file, int64_t begin, int64_t end) {
  index_ = std::make_shared<MappedFile>(file, kIndexWindowBytes);
  index_begin_ = begin;
  sequences_ = (end - begin) / kEntryBytes;
  for (int64_t index = 0; index < size(); ++index) {
    const int64_t before = tokens_;
    for (int64_t which = 0; which < sequences_per_sample(); ++which) {
      const Entry& one = entry(index, which);
      tokens_ += one.length;
      trained_tokens_ += one.trained;
      if (task() == Task::kPrompts) prompt_bytes_ += std::ssize(after_labels(one));
      longest_sequence_ = std::max<int64_t>(longest_sequence_, one.length);
    }
    longest_sample_ = std::max(longest_sample_, tokens_ - before);
  }
  index_->release();
  if (task() == Task::kPrompts) storage_->release();
}

const Dataset::Entry& Dataset::entry(int64_t index, int64_t which) const {
  expect(index >= 0 && index < size() && which < sequences_per_sample(), "a sample's index lies inside the set");
  return index_->view<Entry>(index_begin_ + (index * sequences_per_sample() + which) * kEntryBytes, 1).front();
}

Sample Dataset::sequence(int64_t index, int64_t which) const {
  const Entry& one = entry(index, which);
  const std::span<const TokenId> both = storage_->view<TokenId>(one.offset, int64_t{2} * one.length);
  return {both.first(one.length), both.last(one.length)};
}

int64_t Dataset::targets_per_sample() const {
  if (task() == Task::kClass || task() == Task::kUnpaired) return 1;
  return is_labelled() ? std::max<int64_t>(std::ssize(facts_.classes), 1) : 0;
}

std::span<const float> Dataset::stored_targets(const Entry& one) const {
  if (targets_per_sample() == 0) return {};
  return storage_->view<float>(one.offset + one.length * kTokenBytes, targets_per_sample());
}

std::string_view Dataset::after_labels(const Entry& one) const {
  const int64_t offset = one.offset + one.length * kTokenBytes;
  const int64_t bytes = task() == Task::kPrompts ? storage_->view<PromptHeader>(offset, 1).front().record_bytes()
                                                 : targets_per_sample() * int64_t{sizeof(float)};
  if (bytes == 0) return {};
  const std::span<const char> stored = storage_->view<char>(offset, bytes);
  return {stored.data(), stored.size()};
}

Prompt Dataset::prompt(int64_t index) const {
  expect(task() == Task::kPrompts, "only a set of prompts keeps its rows");
  return prompt_in(after_labels(entry(index, 0)));
}

std::string_view Dataset::attachment(int64_t index) const {
  const std::string_view stored = after_labels(entry(index, 0));
  return task() == Task::kPrompts ? contents_of(stored) : stored;
}

std::vector<float> Dataset::targets(int64_t index) const {
  const std::span<const float> stored = stored_targets(entry(index, 0));
  if (task() != Task::kClass) return {stored.begin(), stored.end()};
  return {static_cast<float>(facts_.class_numbers.at(static_cast<size_t>(stored.front())))};
}

std::optional<bool> Dataset::shared_thinking() const {
  return facts_.shared_thinking < 0 ? std::nullopt : std::optional(facts_.shared_thinking == 1);
}

int64_t Dataset::resident_bytes() const {
  return std::min(tokens_ * kTokenBytes + prompt_bytes_, kTokenWindowBytes) +
         std::min(sequences_ * kEntryBytes, kIndexWindowBytes);
}

int64_t Dataset::stored_bytes() const { return tokens_ * kTokenBytes + prompt_bytes_ + sequences_ * kEntryBytes; }

Dataset Dataset::select(const std::function<bool(int64_t)>& is_wanted) const {
  const File file = scratch_file();
  Appender entries(file);
  std::vector<int64_t> kept(facts_.part_sizes.size());
  for (int64_t index = 0, of = -1, end = 0; index < size(); ++index) {
    while (index == end) end += facts_.part_sizes.at(++of);
    if (!is_wanted(index)) continue;
    ++kept[of];
    for (int64_t which = 0; which < sequences_per_sample(); ++which) entries.add(std::span(&entry(index, which), 1));
  }
  entries.flush();
  if (index_) index_->release();
  Dataset part;
  part.facts_ = facts_;
  part.facts_.part_sizes = kept;
  part.storage_ = storage_;
  part.use_index(file, 0, entries.size());
  return part;
}

Dataset Dataset::compacted() const {
  const File file = scratch_file();
  Appender copy(file);
  const int64_t per_sample = sequences_per_sample();
  for (int64_t i = 0; i < sequences_; ++i) {
    const Sample sample = sequence(i / per_sample, i % per_sample);
    copy.add(sample.input_ids);
    copy.add(sample.labels);
    copy.add(after_labels(entry(i / per_sample, i % per_sample)));
  }
  copy.align(alignof(Entry));
  const int64_t index_begin = copy.size();
  for (int64_t i = 0, offset = 0; i < sequences_; ++i) {
    const Entry& old = entry(i / per_sample, i % per_sample);
    const Entry moved{offset, old.length, old.trained, old.kin, old.origin};
    copy.add(std::span(&moved, 1));
    offset += old.length * kTokenBytes + std::ssize(after_labels(old));
  }
  copy.flush();
  return {facts_, file, index_begin, copy.size()};
}

void Dataset::adopt_classes(const std::vector<std::string>& known) {
  if (task() != Task::kClass) return;
  std::vector<int64_t> indices;
  for (const std::string& name : facts_.classes) {
    const std::optional<int64_t> index = find_class(name, known);
    if (!index) return;
    indices.push_back(*index);
  }
  if (indices.empty()) return;
  for (int64_t& number : facts_.class_numbers) number = indices[number];
  facts_.classes = known;
}

}  // namespace shardtune::data
