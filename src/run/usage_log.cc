#include "run/usage_log.h"

#include <bit>
#include <cmath>
#include <fstream>

#include "base/json.h"
#include "launch/free_space.h"
#include "ops/gpu.h"
#include "ops/gpu/driver.h"
#include "ops/gpu/progress.h"
#include "run/run_folder.h"

namespace shardtune::run {
namespace {

// For each doubling of the step, so that a million steps leave some 500 lines.
constexpr uint64_t kLinesPerDoubling = 32;
// A share of fewer would be mostly noise.
constexpr int64_t kFewestLooks = 10;

struct RankUsage {
  int64_t peak_bytes = 0;
  int64_t gpu_bytes = 0;
  double gpu_busy = NAN;  // Written as null.
};

bool has_line(uint64_t step) { return step % std::max<uint64_t>(std::bit_floor(step) / kLinesPerDoubling, 1) == 0; }

}  // namespace

UsageLog::UsageLog(comm::Group& group, int64_t steps) : group_(group), steps_(steps) {}

double UsageLog::busy_share() {
  const ops::gpu::Activity now = ops::gpu::activity();
  if (now.looks - looks_ < kFewestLooks) return NAN;
  const auto busy = static_cast<double>(now.busy_looks - std::exchange(busy_looks_, now.busy_looks));
  return std::round(100 * busy / static_cast<double>(now.looks - std::exchange(looks_, now.looks))) / 100;
}

void UsageLog::stepped(int64_t step, const fs::path& output) {
  if (step != steps_ && !has_line(step)) return;
  const std::optional<int> gpu = ops::selected_gpu();
  RankUsage own{.peak_bytes = launch::peak_resident_bytes()};
  if (gpu) {
    const ops::gpu::BlockingCall asking;
    own.gpu_bytes = ops::gpu::driver::used_bytes(*gpu);
    own.gpu_busy = busy_share();
  }
  const std::vector<RankUsage> ranks = group_.gather(own);
  if (group_.rank() != 0 || output.empty()) return;

  Json line = {{"step", step}};
  for (const RankUsage& rank : ranks) {
    line["peak_bytes"].push_back(rank.peak_bytes);
    if (!gpu) continue;
    line["gpu_bytes"].push_back(rank.gpu_bytes);
    line["gpu_busy"].push_back(rank.gpu_busy);
  }
  // It is only ever shown, so a failure is no reason to stop. Opening it anew follows a rewind or a move.
  std::ofstream(output / RunFolder::kUsageFile, std::ios::app) << line.dump() + "\n";
}

}  // namespace shardtune::run
