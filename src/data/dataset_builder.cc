#include "data/dataset_builder.h"

#include <algorithm>
#include <map>

#include "data/labels.h"

namespace shardtune::data {

DatasetBuilder::DatasetBuilder(const DataOptions& options, Task task)
    : max_length_(options.max_length), padding_id_(options.is_labelled() ? options.padding_id : -1) {
  dataset_.task_ = task;
  if (task == Task::kClass) dataset_.classes_ = options.classes;
}

bool DatasetBuilder::add(std::vector<Sample> sequences, const Place& place, const std::string& label) {
  bool is_cut = false;
  for (Sample& sequence : sequences) {
    const Sample kept = sequence.slice(0, max_length_);
    if (dataset_.is_labelled() ? kept.size() == 0 : kept.trained_tokens() == 0) {
      ++(sequence.trained_tokens() == 0 ? counts().nothing_to_train : counts().answer_cut_off);
      return false;
    }
    is_cut |= kept.size() < sequence.size();
    sequence = kept;
    while (sequence.size() > 1 && sequence.input_ids.back() == padding_id_)
      sequence = sequence.slice(0, sequence.size() - 1);
  }
  if (is_cut) ++counts().cut;
  for (const Sample& kept : sequences) {
    const TokenId largest = std::max(std::ranges::max(kept.input_ids), std::ranges::max(kept.labels));
    if (largest > dataset_.largest_id_.id) dataset_.largest_id_ = {largest, place()};
  }
  dataset_.append(sequences);
  if (dataset_.task_ == Task::kNumber) {
    dataset_.labels_.push_back(number_of(label));
  } else if (dataset_.task_ == Task::kClass && dataset_.classes_.empty()) {
    unsorted_labels_.push_back(label);
  } else if (dataset_.task_ == Task::kClass) {
    dataset_.labels_.push_back(static_cast<float>(class_of(label, dataset_.classes_)));
  }
  return true;
}

Dataset DatasetBuilder::finish() && {
  if (unsorted_labels_.empty()) return std::move(dataset_);
  dataset_.classes_ = classes_among(unsorted_labels_);
  std::map<std::string_view, float> indices;
  for (const std::string& name : dataset_.classes_) indices.emplace(name, indices.size());
  for (const std::string& label : unsorted_labels_) dataset_.labels_.push_back(indices.at(label));
  return std::move(dataset_);
}

}  // namespace shardtune::data
