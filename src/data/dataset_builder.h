#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "data/dataset.h"

namespace shardtune::data {

// Collects a file's samples: cuts the long ones, drops those with nothing to train, and counts both.
class DatasetBuilder {
 public:
  using Place = std::function<std::string()>;

  // Without classes in `options`, those of a classification are the labels that occur.
  DatasetBuilder(const DataOptions& options, Task task);

  // Returns whether the sample was kept. `place` names its row, and is seldom called. Throws an InputError, without the
  // place, for a label that does not suit the task.
  bool add(std::vector<Sample> sequences, const Place& place, const std::string& label = "");

  RowCounts& counts() { return dataset_.row_counts_; }

  Dataset finish() &&;

 private:
  int64_t max_length_;
  int64_t padding_id_;
  Dataset dataset_;
  std::vector<std::string> unsorted_labels_;
};

}  // namespace shardtune::data
