#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <utility>

#include "data/dataset.h"

namespace shardtune::data {

// Collects a file's samples: cuts the long ones, drops those with nothing to train, and counts both.
class DatasetBuilder {
 public:
  explicit DatasetBuilder(int64_t max_length) : max_length_(max_length) {}

  // Returns whether the sample was kept. `place` names its row, and is seldom called.
  bool add(Sample whole, const std::function<std::string()>& place);

  RowCounts& counts() { return dataset_.row_counts_; }

  Dataset finish() && { return std::move(dataset_); }

 private:
  int64_t max_length_;
  Dataset dataset_;
};

}  // namespace shardtune::data
