#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "data/store/dataset.h"

namespace shardtune::data {

struct LengthRange {
  int64_t from = 0;
  int64_t to = 0;
  int64_t count = 0;
};

// How many sequences there are of each length, in up to ten equal ranges, and the same as lines with bars.
std::vector<LengthRange> length_ranges(const Dataset& set);
std::string length_histogram(const Dataset& set);

}  // namespace shardtune::data
