#include "data/dataset.h"

#include <algorithm>

#include "base/error.h"
#include "data/labels.h"

namespace shardtune::data {

Sample Dataset::sequence(int64_t index, int64_t which) const {
  expect(index >= 0 && index < size() && which < sequences_per_sample(), "a sample's index lies inside the set");
  const int64_t place = index * sequences_per_sample() + which;
  return storage_.view().slice(starts_[place], starts_[place + 1] - starts_[place]);
}

Dataset Dataset::select(std::span<const int64_t> indices) const {
  Dataset part;
  part.task_ = task_;
  part.classes_ = classes_;
  part.largest_id_ = largest_id_;
  part.row_counts_ = row_counts_;
  std::vector<Sample> sequences(sequences_per_sample());
  for (const int64_t index : indices) {
    for (int64_t which = 0; Sample& one : sequences) one = sequence(index, which++);
    part.append(sequences);
    if (is_labelled()) part.labels_.push_back(labels_[index]);
  }
  return part;
}

void Dataset::adopt_classes(const std::vector<std::string>& known) {
  std::vector<float> indices;
  for (const std::string& name : classes_) {
    const std::optional<int64_t> index = find_class(name, known);
    if (!index) return;
    indices.push_back(static_cast<float>(*index));
  }
  if (indices.empty()) return;
  for (float& label : labels_) label = indices[static_cast<size_t>(label)];
  classes_ = known;
}

void Dataset::append(std::span<const Sample> sequences) {
  const int64_t before = tokens();
  for (const Sample& one : sequences) {
    storage_.input_ids.insert(storage_.input_ids.end(), one.input_ids.begin(), one.input_ids.end());
    storage_.labels.insert(storage_.labels.end(), one.labels.begin(), one.labels.end());
    starts_.push_back(std::ssize(storage_.input_ids));
    trained_tokens_ += one.trained_tokens();
    longest_sequence_ = std::max(longest_sequence_, one.size());
  }
  longest_sample_ = std::max(longest_sample_, tokens() - before);
}

}  // namespace shardtune::data
