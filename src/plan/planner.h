#pragma once

#include <memory>
#include <string>
#include <vector>

#include "plan/footprint.h"

namespace shardtune::timing {
struct RunWork;
}

namespace shardtune::planning {

// What a layout is chosen for.
struct Job {
  const Training& training;
  const model::Architecture& model;
  const Workload& workload;
  Machine machine;
  fs::path checkpoints;  // Where the run keeps them.
  int64_t data_bytes = 0;
};

// A plan, and what it takes.
struct Forecast {
  bool fits() const { return obstacle.empty(); }

  Plan plan;
  Machine machine;
  Footprint footprint;
  std::shared_ptr<const Workload> workload;
  int64_t trained_parameters = 0;
  int64_t disk_bytes = 0;  // Of all ranks: offload, `keep` + 1 checkpoints and the result.
  std::string obstacle;    // Why it does not fit, and what would.
  std::vector<std::string> warnings;
  std::shared_ptr<const timing::RunWork> work;  // Only `predict` counts it.
};

// Completes the job's plan with the fastest layout that the request allows and that fits the memory limit, or with the
// smallest if none does. Throws InputError for settings that contradict each other or the model.
Forecast choose_layout(const recipe::Recipe& request, const Job& given);

// A rank's share of the memory that is free now.
int64_t usual_memory_limit(int local_ranks, int64_t kept_bytes = 0);
int64_t usual_gpu_memory_limit(int local_ranks, bool may_share = false);

}  // namespace shardtune::planning
