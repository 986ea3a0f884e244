#pragma once

#include <array>

#include "plan/engine.h"
#include "plan/workload.h"

namespace shardtune::planning {

// The hardware that a run is planned for.
struct Machine {
  // The run is for GPUs that this machine lacks, so its memory and disks say nothing.
  bool is_elsewhere() const;

  int ranks = 1;
  int local_ranks = 1;
  bool gpu = false;
  bool forked = false;     // The ranks are forked from a launcher.
  bool restarts = false;   // A launcher starts them again if one is lost.
  int64_t kept_bytes = 0;  // Of this host's memory: the shadows from before a restart, which count as free.
};

// What a layout costs one rank.
struct Footprint {
  // Sets the engine up in memory that is only counted. `data_bytes` is what the samples take.
  static Footprint of(const model::Architecture& model, const EngineOptions& options, const Demand& demand,
                      const Machine& machine, int64_t data_bytes);

  // What it takes beside the engine to be a replica under a lighthouse.
  void add_replica(const shard::StoreOptions& store);

  int64_t peak_host_bytes() const;
  int64_t peak_device_bytes() const;

  // On a CPU everything counts as the host's.
  std::array<int64_t, ops::kPurposes.size()> host{};
  std::array<int64_t, ops::kPurposes.size()> device{};
  int64_t program_on_host = 0;  // Code, libraries and samples.
  int64_t program_on_device = 0;
  int64_t temporaries_on_device = 0;  // What ATen's allocator holds beside the arena's matrices.
  int64_t offloaded_to_disk = 0;
  int64_t shadow_on_host = 0;  // Like the next, a share of what the host's keeper has.
  int64_t shadow_on_disk = 0;
  int64_t sampled_at_once = 0;     // The texts that the cache is for, if any,
  bool holds_round = false;        // and whether the rank has all the weights while it samples them.
  shard::TrafficEstimate traffic;  // Of one step.
  double seconds = 0;              // Likewise, from fixed nominal rates: good only for ranking layouts.
};

}  // namespace shardtune::planning
