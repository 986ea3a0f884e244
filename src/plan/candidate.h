#pragma once

#include "launch/process_limits.h"
#include "plan/planner.h"

// A layout that is being weighed: what it takes, and whether that is there.
namespace shardtune::planning {

struct Candidate {
  Layout layout;
  EngineOptions engine;
  Footprint footprint;
  int64_t sampling_batch = 0;
};

Candidate measure(const Layout& layout, const Job& job, bool keeps_packed = false);

Job with_workload(const Job& job, const Workload& workload);

// What parallel.memory_limit bounds: the device's memory on a GPU, and otherwise the host's.
int64_t limited_bytes(const Candidate& candidate, const Job& job);
bool fits_memory(const Candidate& candidate, const Job& job);
// What a GPU offloads to the host must fit there too.
bool fits_host(const Candidate& candidate, const Job& job);

launch::Ulimit memory_ulimit(const Job& job);
// How much of `free_bytes` a run takes unasked.
int64_t usable_share(int64_t free_bytes);

}  // namespace shardtune::planning
