#pragma once

#include <cstdint>
#include <string>

#include "data/dataset.h"

namespace shardtune::data {

// How many sequences there are of each length, in up to ten equal ranges, as lines with bars.
std::string length_histogram(const Dataset& set);

// The validation samples whose tokens are also those of some training sample.
int64_t count_shared(const Dataset& train, const Dataset& validation);

}  // namespace shardtune::data
