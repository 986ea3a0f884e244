#pragma once

#include <vector>

#include "ops/kernels.h"
#include "plan/engine.h"
#include "plan/timing/stopwatch.h"
#include "plan/timing/work.h"

namespace shardtune::timing {

// Adds a reading for each kind of work that kernels do. Returns the share of the cores that the large matmuls got.
double time_kernels(ops::Kernels& kernels, const model::DecoderOptions& options, Stopwatch& stopwatch,
                    std::vector<Reading>& readings);

}  // namespace shardtune::timing
