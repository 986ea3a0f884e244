#include "plan/disk_use.h"

#include <algorithm>

#include "base/quantity.h"
#include "checkpoint/directory.h"
#include "launch/free_space.h"
#include "launch/process_limits.h"
#include "plan/optimizer_settings.h"

namespace shardtune::planning {
namespace {

// The result is cut into files of about this size.
constexpr int64_t kResultFileBytes = 5'000'000'000;

int64_t checkpoint_bytes(const Job& job) {
  if (job.training.checkpoint.every == 0) return 0;
  return trained_state_bytes(job.training.optimizer, job.model);
}

// A file that may not grow would otherwise show only once the steps have been taken.
std::string file_size_obstacle(const Layout& layout, const Footprint& footprint, const Job& job, int64_t checkpoint,
                               int64_t result) {
  const int64_t writers = layout.sharding == shard::Strategy::kNoShard ? 1 : job.machine.ranks / layout.replicas;
  const int64_t largest =
      std::max({checkpoint / writers, std::min(result, kResultFileBytes), footprint.offloaded_to_disk});
  const launch::Ulimit limit = launch::largest_file();
  if (largest <= limit.bytes) return "";
  return fmt::format("the run writes a file of {}, which is more than {} allows; raise that", format_bytes(largest),
                     limit.name);
}

// An adapter's state is small beside the layers' inputs.
const char* way_to_offload_less(const Layout& layout, const Footprint& footprint, const Job& job) {
  if (footprint.shadow_on_disk > 0) return "set fault_tolerance.shadow=false";
  if (layout.offload == shard::Offload::kDisk && !job.model.adapter) return "use LoRA (lora.rank=16)";
  return layout.offload_activations == shard::Offload::kDisk ? "lower data.max_length" : "lower lora.rank";
}

}  // namespace

DiskUse check_disks(const recipe::Recipe& request, const Layout& layout, const Footprint& footprint, const Job& job) {
  const int64_t result = job.model.trained_parameter_count() * bytes_of(save_type(request, job.model));
  const int64_t of_a_rank = footprint.offloaded_to_disk + footprint.shadow_on_disk;
  const int64_t checkpoint = checkpoint_bytes(job);
  const int64_t kept = job.training.checkpoint.keep + 1;
  const int64_t checkpoints = kept * checkpoint;
  DiskUse use{checkpoints + result + of_a_rank * job.machine.ranks};
  if (job.machine.is_elsewhere()) return use;
  use.obstacle = file_size_obstacle(layout, footprint, job, checkpoint, result);
  if (!use.obstacle.empty()) return use;

  const std::string& offload_dir = layout.offload_dir;
  const launch::FileSystem for_output = launch::FileSystem::of(job.checkpoints);
  const launch::FileSystem for_offload = launch::FileSystem::of(offload_dir);
  const int64_t offloaded = of_a_rank * job.machine.local_ranks;
  if (offloaded > 0 && for_offload.in_memory) {
    const int64_t needed = offloaded + footprint.peak_host_bytes() * job.machine.local_ranks;
    if (needed > launch::free_memory()) {
      use.obstacle = fmt::format(
          "{} is kept in memory, so the run would need {} of that, where {} is free; set parallel.offload_dir to a "
          "folder on a disk",
          offload_dir, format_bytes(needed), format_bytes(launch::free_memory()));
      return use;
    }
    use.warning =
        fmt::format("{} is kept in memory, so offloading to it saves none; set parallel.offload_dir", offload_dir);
  }
  if (offloaded > for_offload.free_bytes) {
    use.obstacle =
        fmt::format("offload needs {} in {}, where {} is free; set parallel.offload_dir to a larger disk, or {}",
                    format_bytes(offloaded), offload_dir, format_bytes(for_offload.free_bytes),
                    way_to_offload_less(layout, footprint, job));
    return use;
  }
  const int64_t beside = for_offload.id == for_output.id ? offloaded : 0;
  const int64_t room = for_output.free_bytes + std::min(checkpoints, checkpoint::Directory(job.checkpoints).bytes());
  if (checkpoints + result + beside <= room) return use;
  const int64_t affordable = checkpoint == 0 ? 0 : (room - result - beside) / checkpoint;
  const std::string fewer = affordable >= 2           ? fmt::format("checkpoint.keep={}, or with ", affordable - 1)
                            : result + beside <= room ? "checkpoint.every=0, or with "
                                                      : "";
  use.obstacle = fmt::format(
      "the run needs {} in {} ({} for {} checkpoints, {} for the result, {} for offload), where {} is free; it "
      "would fit with {}an `output` on a larger disk",
      format_bytes(checkpoints + result + beside), job.training.output.string(), format_bytes(checkpoints),
      checkpoint == 0 ? 0 : kept, format_bytes(result), format_bytes(beside), format_bytes(room), fewer);
  return use;
}

}  // namespace shardtune::planning
