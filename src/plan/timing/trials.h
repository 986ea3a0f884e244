#pragma once

#include "base/file.h"
#include "plan/plan.h"
#include "plan/timing/work.h"

namespace shardtune::timing {

// What speeds are measured for.
struct Setup {
  planning::Arithmetic arithmetic;
  int threads = 1;  // Of all the host's ranks together.
  fs::path folder;  // It need not exist yet. A file with no name is written to its file system.
};

struct Measurement {
  Speeds speeds;
  bool was_disturbed = false;  // Other work had some of the cores or of the GPU, so the speeds are less sure.
};

// Times the engine's own kernels, the memory and the disk, for a few seconds. A forked process does that, so this one
// starts no threads or GPU, and takes no memory. Throws RunError.
Measurement measure_speeds(const Setup& setup);

}  // namespace shardtune::timing
