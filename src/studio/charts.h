#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "base/json_fwd.h"
#include "studio/line_log.h"

namespace shardtune::studio {

// Runs' logs as the page draws them. The steps of the runs that were last asked for stay in memory, so that a live
// chart costs only its new lines. Safe for several threads.
class Charts {
 public:
  struct Step {
    int64_t step = 0;
    float loss = 0;
    float rate = 0;
    float grad_norm = 0;
    float tokens = 0;
    float seconds = 0;
    std::vector<std::pair<std::string, float>> figures;  // Those that only some objectives log, by name.
  };

  // With at most `points` in each curve.
  Json metrics(const fs::path& run, int64_t points);
  Json timeline(const fs::path& run);

 private:
  struct Followed {
    fs::path folder;
    LineFollower lines;
    std::vector<Step> steps;
  };

  std::vector<Step> steps_in(const fs::path& folder);

  std::mutex mutex_;
  std::list<Followed> recent_;
};

// The memory of each rank of each replica, and the use of its GPU.
Json usage_of_ranks(const fs::path& run);

// The objects of one log of all a run's replicas, each step once and in order.
std::vector<Json> merged_log(const fs::path& run, const char* file);

}  // namespace shardtune::studio
