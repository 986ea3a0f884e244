#include "plan/candidate.h"

#include <algorithm>

#include "base/torch_library.h"
#include "plan/optimizer_settings.h"
#include "plan/sharing.h"

namespace shardtune::planning {
namespace {

// The most of the softmax that is kept for the head's own gradient, which otherwise costs one more matmul.
constexpr int64_t kKeptSoftmaxBytes = int64_t{256} << 20;
constexpr int64_t kKeptSoftmaxBytesOnGpu = int64_t{4} << 30;
// From so many tokens in a pass on, rounding the weights for each visit costs little beside their matmuls.
constexpr double kTokensToRoundOnUse = 768;
// The percentage of the free memory that a run takes unasked. The rest covers the plan's error.
constexpr int64_t kUsableShare = 95;

}  // namespace

Candidate measure(const Layout& layout, const Job& job, bool keeps_packed) {
  const Training& training = job.training;
  EngineOptions engine = engine_options(training.arithmetic, layout, training.optimizer);
  engine.second = training.second;
  if (job.workload.shares()) share_prefixes(engine);
  engine.store.second_rate = second_rate_tensors(training.optimizer, job.model);
  const Demand& demand = job.workload.demand(engine.batching);
  engine.answers = job.workload.answers();
  engine.store.holds_round = layout.hold_weights.value_or(false) && demand.answers.requests > 0;
  engine.store.keeps_packed = keeps_packed;
  // A replica's gradients are also in the hands of its exchange with the others.
  const bool lends_gradients = !engine.store.on_gpu && !training.fault_tolerance.is_replica();
  engine.store.shares_gradients = lends_gradients && demand.is_one_pass;
  engine.store.rounds_on_use = lends_gradients && demand.tokens >= kTokensToRoundOnUse * demand.passes;
  model::DecoderOptions& decoder = engine.decoder;
  decoder.micro_batch_tokens = demand.micro_batch_tokens;
  decoder.pass_tokens = demand.pass_tokens;
  decoder.trained_tokens = demand.trained_tokens;
  decoder.router_weight = training.objective.router_weight;
  if (training.objective.name == objective::Loss::kGrpo)
    decoder.temperature = static_cast<float>(training.objective.temperature);
  // From the settings rather than the steps, so that a longer run rounds as a shorter one did.
  const int64_t tokens =
      std::max(engine.batching.micro_batch_tokens, job.workload.longest_sample()) * engine.batching.micro_batches;
  // What is kept rounds otherwise than what is computed again.
  if (!decoder.recompute || training.arithmetic.exact) {
    const int64_t bytes = engine.store.on_gpu ? kKeptSoftmaxBytesOnGpu : kKeptSoftmaxBytes;
    decoder.kept_ids = bytes / bytes_of(decoder.compute) / tokens;
  }
  if (training.fault_tolerance.is_replica()) torch_library::load();  // For Gloo, so that it is counted.
  Footprint footprint = Footprint::of(job.model, engine, demand, job.machine, job.data_bytes);
  if (training.fault_tolerance.is_replica()) footprint.add_replica(engine.store);
  return {layout, engine, footprint, job.workload.sampling_batch()};
}

Job with_workload(const Job& job, const Workload& workload) {
  return {job.training, job.model, workload, job.machine, job.checkpoints, job.data_bytes};
}

int64_t limited_bytes(const Candidate& candidate, const Job& job) {
  return job.machine.gpu ? candidate.footprint.peak_device_bytes() : candidate.footprint.peak_host_bytes();
}

bool fits_memory(const Candidate& candidate, const Job& job) {
  return limited_bytes(candidate, job) <= candidate.layout.memory_limit;
}

bool fits_host(const Candidate& candidate, const Job& job) {
  if (!job.machine.gpu || job.machine.is_elsewhere()) return true;
  const int64_t room =
      std::min(usual_memory_limit(job.machine.local_ranks, job.machine.kept_bytes), memory_ulimit(job).bytes);
  return candidate.footprint.peak_host_bytes() <= room;
}

launch::Ulimit memory_ulimit(const Job& job) {
  return launch::memory_within_ulimit(job.machine.local_ranks, job.training.fault_tolerance.is_replica());
}

int64_t usable_share(int64_t free_bytes) { return std::max<int64_t>(free_bytes * kUsableShare / 100 >> 20, 1) << 20; }

}  // namespace shardtune::planning
