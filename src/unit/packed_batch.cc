#include "unit/packed_batch.h"

#include <algorithm>

#include "base/error.h"
#include "base/random.h"

namespace shardtune::unit {

int64_t Sequence::trained_tokens() const {
  if (labels.empty()) return ids.empty() ? 0 : 1;
  return std::ranges::count_if(labels.subspan(1), [](int32_t label) { return label >= 0; });
}

int64_t Sequence::useful_length(bool whole) const {
  if (labels.empty() || whole) return std::ssize(ids);
  int64_t last = std::ssize(labels) - 1;
  while (last > 0 && labels[last] < 0) --last;
  return std::max<int64_t>(last, 0);
}

void PackedBatch::clear() {
  last_rows_.clear();
  ids.clear();
  positions.clear();
  noise_keys.clear();
  segments.clear();
  whole_lengths.clear();
  scored_rows.clear();
  targets.clear();
}

std::vector<int32_t> PackedBatch::add(const Sequence& sequence, bool whole, int64_t shared_rows) {
  const int64_t length = sequence.useful_length(whole);
  expect(shared_rows <= std::min(length, std::ssize(last_rows_)), "shared rows that both sequences have");
  last_rows_.resize(shared_rows);
  if (length > shared_rows) add_rows(sequence, shared_rows, length);
  std::vector<int32_t> trained_rows;
  for (int64_t position = 0; position < length; ++position) {
    int32_t next = position + 1 < std::ssize(sequence.labels) ? sequence.labels[position + 1] : -1;
    if (sequence.labels.empty() && position + 1 == length) next = 0;
    if (next >= 0) score(trained_rows.emplace_back(last_rows_[position]), next);
  }
  return trained_rows;
}

void PackedBatch::add_rows(const Sequence& sequence, int64_t first_position, int64_t length) {
  const RandomStream noise(sequence.noise_key);
  for (int64_t position = first_position; position < length; ++position) {
    noise_keys.push_back(static_cast<int32_t>(noise.bits(position)));
    last_rows_.push_back(static_cast<int32_t>(tokens() + position - first_position));
  }
  whole_lengths.push_back(std::ssize(sequence.ids));
  append(sequence.ids.subspan(first_position, length - first_position), tokens(), first_position);
  if (first_position == 0) return;
  const int64_t fork = last_rows_[first_position - 1];
  const auto parent = std::ranges::upper_bound(segments, fork, {}, &ops::Segment::first_query) - 1;
  segments.back().parent = parent - segments.begin();
  segments.back().parent_rows = fork + 1 - parent->first_query;
}

// A shared row may be scored already, or may not have been trained in the sequences so far.
void PackedBatch::score(int32_t row, int32_t target) {
  const int64_t place = std::ranges::lower_bound(scored_rows, row) - scored_rows.begin();
  if (place < std::ssize(scored_rows) && scored_rows[place] == row)
    return expect(targets[place] == target, "one target for a shared row");
  scored_rows.insert(scored_rows.begin() + place, row);
  targets.insert(targets.begin() + place, target);
}

void PackedBatch::add_continuation(std::span<const int32_t> new_ids, int64_t text, int64_t cache_row, int64_t cached,
                                   int64_t whole_length) {
  append(new_ids, cache_row, cached);
  segments.back().text = text;
  noise_keys.resize(ids.size());
  whole_lengths.push_back(whole_length);
  scored_rows.push_back(tokens() - 1);
}

void PackedBatch::append(std::span<const int32_t> new_ids, int64_t first_key, int64_t first_position) {
  const int64_t count = std::ssize(new_ids);
  segments.push_back({tokens(), count, first_key, first_position + count});
  ids.insert(ids.end(), new_ids.begin(), new_ids.end());
  for (int64_t i = 0; i < count; ++i) positions.push_back(first_position + i);
}

}  // namespace shardtune::unit
