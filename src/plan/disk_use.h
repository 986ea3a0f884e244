#pragma once

#include <string>

#include "plan/planner.h"

namespace shardtune::planning {

struct DiskUse {
  int64_t bytes = 0;
  std::string obstacle;  // What does not fit on this machine's disks.
  std::string warning;
};

// What a run's checkpoints, offload, shadows and result take, and whether the disks have room for them.
DiskUse check_disks(const recipe::Recipe& request, const Layout& layout, const Footprint& footprint, const Job& job);

}  // namespace shardtune::planning
