#include "data/dataset.h"

#include <algorithm>

#include "base/error.h"

namespace shardtune::data {

Sample Dataset::operator[](int64_t index) const {
  expect(index >= 0 && index < size(), "a sample's index lies inside the set");
  return storage_.view().slice(starts_[index], starts_[index + 1] - starts_[index]);
}

Dataset Dataset::select(std::span<const int64_t> indices) const {
  Dataset part;
  part.largest_id_ = largest_id_;
  part.row_counts_ = row_counts_;
  for (const int64_t index : indices) part.append((*this)[index]);
  return part;
}

void Dataset::append(Sample sample) {
  storage_.input_ids.insert(storage_.input_ids.end(), sample.input_ids.begin(), sample.input_ids.end());
  storage_.labels.insert(storage_.labels.end(), sample.labels.begin(), sample.labels.end());
  starts_.push_back(std::ssize(storage_.input_ids));
  trained_tokens_ += sample.trained_tokens();
  longest_sample_ = std::max(longest_sample_, sample.size());
}

}  // namespace shardtune::data
