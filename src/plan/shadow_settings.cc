#include "plan/shadow_settings.h"

#include "base/quantity.h"
#include "plan/disk_use.h"
#include "plan/optimizer_settings.h"

namespace shardtune::planning {
namespace {

constexpr int64_t kKeeperBytes = int64_t{16} << 20;  // Its threads and tiles, for each rank.
// A nominal rate, by which `auto` passes over a disk that would hold up the steps.
constexpr double kShadowDiskBytesPerSecond = 1e9;

// Empty if nothing stands in the way.
std::string obstacle_to_shadow(const Training& training) {
  if (training.fault_tolerance.is_replica()) return "a lighthouse, since a replica heals from the others";
  if (training.optimizer.name == optim::Optimizer::kMuon)
    return "optimizer.name=muon, whose update needs whole matrices and so more than a shadow has";
  if (training.arithmetic.on_gpu() && training.arithmetic.kernels == recipe::KernelChoice::kPortable)
    return "train.kernels=portable on a GPU, whose updates need not round as the host's do";
  return "";
}

// The state and one fp32 gradient. Ranks that have the same values share them out.
int64_t shadow_bytes(const Job& job) {
  const int64_t gradient = job.model.trained_parameter_count() * bytes_of(ops::DType::kF32);
  return ceil_div(trained_state_bytes(job.training.optimizer, job.model) + gradient, int64_t{job.machine.ranks});
}

Candidate with_shadow(Candidate candidate, Shadow place, const Job& job) {
  Footprint& footprint = candidate.footprint;
  footprint.shadow_on_host = kKeeperBytes + (place == Shadow::kMemory ? shadow_bytes(job) : 0);
  footprint.shadow_on_disk = place == Shadow::kDisk ? shadow_bytes(job) : 0;
  return candidate;
}

bool has_room(const Candidate& candidate, const Job& job) {
  return fits_memory(candidate, job) && fits_host(candidate, job);
}

// Every step reads and writes all of it.
bool disk_keeps_up(const Footprint& footprint) {
  return 2 * static_cast<double>(footprint.shadow_on_disk) / kShadowDiskBytesPerSecond <= footprint.seconds;
}

}  // namespace

Shadow place_shadow(const recipe::Recipe& request, Candidate& chosen, const Job& job) {
  const bool is_asked_for = request.fault_tolerance.shadow.value_or(false);
  if (!request.fault_tolerance.shadow.value_or(job.machine.restarts)) return Shadow::kNone;
  if (const std::string obstacle = obstacle_to_shadow(job.training); !obstacle.empty()) {
    if (!is_asked_for) return Shadow::kNone;
    throw InputError("fault_tolerance.shadow does not go with {}; set it to auto", obstacle);
  }
  // Someone who asks for offload to disk wants memory back.
  if (request.parallel.offload != shard::Offload::kDisk) {
    if (Candidate in_memory = with_shadow(chosen, Shadow::kMemory, job); has_room(in_memory, job)) {
      chosen = std::move(in_memory);
      return Shadow::kMemory;
    }
  }
  Candidate on_disk = with_shadow(chosen, Shadow::kDisk, job);
  const bool is_quick = chosen.layout.offload == shard::Offload::kDisk || disk_keeps_up(on_disk.footprint);
  if (!is_asked_for && !(is_quick && has_room(on_disk, job) &&
                         check_disks(request, on_disk.layout, on_disk.footprint, job).obstacle.empty()))
    return Shadow::kNone;
  chosen = std::move(on_disk);
  return Shadow::kDisk;
}

}  // namespace shardtune::planning
