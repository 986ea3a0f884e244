#include "unit/packed_batch.h"

#include <algorithm>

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

std::span<const int32_t> Sequence::stem() const {
  if (labels.empty()) return {};
  const auto trained = std::ranges::find_if(labels.subspan(1), [](int32_t label) { return label >= 0; });
  return ids.first(trained == labels.end() ? 0 : trained - labels.begin() - 1);
}

void PackedBatch::clear() {
  stems.clear();
  ids.clear();
  positions.clear();
  noise_keys.clear();
  segments.clear();
  whole_lengths.clear();
  scored_rows.clear();
  targets.clear();
}

void PackedBatch::add_branch(const Sequence& sequence) {
  stems.resize(segments.size());
  const Stem stem =
      stems.back().rows > 0 ? stems.back() : Stem{segments.back().first_query, std::ssize(sequence.stem())};
  add_from(stem.rows, sequence, /*whole=*/false);
  stems.back() = stem;
}

void PackedBatch::add_from(int64_t first, const Sequence& sequence, bool whole) {
  const int64_t length = sequence.useful_length(whole);
  if (length == 0) return;
  for (int64_t position = first; position < length; ++position) {
    int32_t next = position + 1 < std::ssize(sequence.labels) ? sequence.labels[position + 1] : -1;
    if (sequence.labels.empty() && position + 1 == length) next = 0;
    if (next < 0) continue;
    scored_rows.push_back(tokens() + position - first);
    targets.push_back(next);
  }
  const RandomStream noise(sequence.noise_key);
  for (int64_t position = first; position < length; ++position)
    noise_keys.push_back(static_cast<int32_t>(noise.bits(position)));
  whole_lengths.push_back(std::ssize(sequence.ids));
  append(sequence.ids.subspan(first, length - first), tokens(), first);
  if (!stems.empty()) stems.emplace_back();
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
