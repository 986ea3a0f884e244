#include "plan/layout_warnings.h"

#include <algorithm>

#include "base/quantity.h"
#include "base/spelling.h"
#include "launch/free_space.h"
#include "optim/optimizer.h"
#include "plan/optimizer_settings.h"

namespace shardtune::planning {
namespace {

using recipe::Recipe;
using shard::Offload;
using shard::Strategy;

// What parallel.bucket_size=auto is on CPUs. Stored recipes may spell it out.
constexpr int64_t kCpuBucketBytes = int64_t{16} << 20;

template <typename Condition>
bool any_parameter(const model::Architecture& model, const Condition& holds) {
  return std::ranges::any_of(model.units,
                             [&](const unit::Unit& unit) { return std::ranges::any_of(unit.parameters, holds); });
}

}  // namespace

std::vector<std::string> idle_controls(const Layout& layout, const Job& job) {
  const int ranks = job.machine.ranks;
  const bool is_quantised = any_parameter(job.model, [](const unit::Parameter& own) { return own.code.has_value(); });
  const bool is_replica = job.training.fault_tolerance.is_replica();
  const recipe::ParallelOptions usual;
  const bool offloads = layout.offload != Offload::kNone;
  const bool shards = ranks > layout.replicas && layout.sharding != Strategy::kNoShard;
  std::vector<std::string> notes;
  const auto check = [&](const char* key, bool changed, bool has_meaning, const char* reason) {
    if (changed && !has_meaning) notes.push_back(fmt::format("parallel.{} has no effect: {}", key, reason));
  };
  const char* const alone = "one rank has no collectives";
  const char* const unsharded = "nothing is sharded with no_shard, or with one rank to a copy";
  check("bucket_size", layout.bucket_size.value_or(kCpuBucketBytes) != kCpuBucketBytes, ranks > 1, alone);
  check("average_in_collective", layout.average_in_collective, ranks > 1, alone);
  check("reduce_dtype", layout.reduce_dtype != usual.reduce_dtype, ranks > 1 || is_replica, alone);
  check("overlap", !layout.overlap, ranks > 1 || offloads || is_replica || is_quantised,
        "one rank without offload has no transfers");
  check("gather_dtype", layout.gather_dtype.has_value(), shards, unsharded);
  check("keep_whole", !layout.keep_whole.empty(), shards, unsharded);
  check("reshard_after_forward", !layout.reshard_after_forward,
        offloads || is_quantised || (shards && layout.sharding == Strategy::kOptimGradsParams),
        "weights stay whole unless they are offloaded or sharded by optim_grads_params");
  return notes;
}

std::vector<std::string> layout_warnings(const Recipe& request, const Candidate& chosen, const Job& job) {
  std::vector<std::string> warnings = idle_controls(chosen.layout, job);
  note_idle_optimizer_keys(job.training.optimizer, warnings);
  if (!fits_host(chosen, job)) {
    warnings.push_back(fmt::format(
        "each rank will need {} of the host's memory, which is more than is free; parallel.offload=disk needs less",
        format_bytes(chosen.footprint.peak_host_bytes())));
  }
  if (request.parallel.hold_weights && chosen.footprint.sampled_at_once == 0)
    warnings.emplace_back("parallel.hold_weights has no effect: the run samples no text");
  if (request.train.recomputed_layers && !chosen.layout.recompute)
    warnings.emplace_back("train.recomputed_layers has no effect with train.recompute=false");
  const bool has_own_folder = chosen.layout.offload_dir != job.training.output.string();
  const bool may_offload_to_disk = request.parallel.offload.value_or(Offload::kDisk) == Offload::kDisk ||
                                   chosen.layout.offload_activations == Offload::kDisk;
  if (has_own_folder && !may_offload_to_disk)
    warnings.emplace_back("parallel.offload_dir has no effect without parallel.offload=disk");
  const int64_t on_this_host = chosen.footprint.peak_host_bytes() * job.machine.local_ranks;
  const bool is_within_given_limit = request.parallel.memory_limit && !job.machine.gpu && fits_memory(chosen, job);
  if (is_within_given_limit && on_this_host > launch::free_memory()) {
    warnings.push_back(
        fmt::format("parallel.memory_limit is for each rank: this host's will need {}, and only {} is free",
                    format_bytes(on_this_host), format_bytes(launch::free_memory())));
  }
  return warnings;
}

std::vector<std::string> slowdowns(const Recipe& request, const Candidate& chosen, const Job& job,
                                   const std::string& ulimit) {
  std::vector<std::string> warnings;
  const std::string limit = format_bytes(chosen.layout.memory_limit);
  if (!request.parallel.offload && chosen.layout.offload == Offload::kDisk) {
    warnings.push_back(
        fmt::format("the run does not fit in {} for each rank{}, so it offloads to disk, which is slower{}", limit,
                    ulimit.empty() ? "" : ", which is what " + ulimit + " leaves",
                    job.model.adapter ? "" : "; LoRA (lora.rank=16) needs far less"));
  }
  if (!request.parallel.offload_activations && chosen.layout.offload_activations == Offload::kDisk) {
    warnings.push_back(
        fmt::format("the activations do not fit in {} for each rank, so the layers' inputs go to disk", limit));
  }
  if (chosen.sampling_batch < job.workload.sampling_batch()) {
    warnings.push_back(fmt::format("the cache for {} does not fit in {} for each rank, so it samples {} at once",
                                   counted(job.workload.sampling_batch(), "text"), limit, chosen.sampling_batch));
  }
  if (chosen.sampling_batch > 0 && !chosen.footprint.holds_round && !request.parallel.hold_weights) {
    warnings.push_back(fmt::format(
        "all the weights do not fit in {} for each rank, so sampling fetches them for each token, which is much slower",
        limit));
  }
  return warnings;
}

}  // namespace shardtune::planning
