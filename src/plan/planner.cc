#include "plan/planner.h"

#include <algorithm>
#include <iterator>

#include "base/quantity.h"
#include "base/spelling.h"
#include "launch/free_space.h"
#include "ops/gpu.h"
#include "optim/optimizer.h"
#include "plan/disk_use.h"
#include "plan/exact_settings.h"
#include "plan/layout_search.h"
#include "plan/layout_warnings.h"
#include "plan/memory_advice.h"
#include "plan/optimizer_settings.h"
#include "plan/shadow_settings.h"
#include "plan/sharing.h"

namespace shardtune::planning {
namespace {

using recipe::Recipe;

void check_settings(const recipe::ParallelOptions& parallel, const Job& job) {
  if (parallel.replicas && job.machine.ranks % *parallel.replicas != 0) {
    throw InputError("parallel.replicas is {}, which does not divide the {}; start a multiple of {} ranks",
                     *parallel.replicas, counted(job.machine.ranks, "rank"), *parallel.replicas);
  }
  if (job.training.objective.router_weight > 0 && !job.model.config.has_experts())
    throw InputError("objective.router_weight is for a model with experts, and this one has none; leave it out");
  for (const std::string& entry : parallel.keep_whole) {
    std::vector<std::string> names;
    bool matched = entry.find_first_not_of("0123456789") == std::string::npos;
    for (const unit::Unit& unit : job.model.units) {
      for (const unit::Parameter& parameter : unit.parameters) {
        matched = matched || shard::keeps_whole(entry, parameter);
        names.push_back(parameter.name);
      }
    }
    if (matched) continue;
    throw InputError("parallel.keep_whole: \"{}\" matches no tensor; use a part of a name such as {}", entry,
                     nearest_word(entry, names));
  }
}

int64_t memory_limit(const Recipe& request, const Job& job) {
  if (request.parallel.memory_limit) return *request.parallel.memory_limit;
  if (job.machine.is_elsewhere())
    throw InputError("say how much memory each GPU has, as in parallel.memory_limit=80GiB");
  return job.machine.gpu ? usual_gpu_memory_limit(job.machine.local_ranks)
                         : usual_memory_limit(job.machine.local_ranks, job.machine.kept_bytes);
}

}  // namespace

int64_t usual_memory_limit(int local_ranks, int64_t kept_bytes) {
  return usable_share((launch::free_memory() + kept_bytes) / local_ranks);
}

int64_t usual_gpu_memory_limit(int local_ranks, bool may_share) {
  const int gpus = std::min(local_ranks, ops::find_gpus().count);
  return usable_share(ops::least_free_gpu_bytes(gpus) / (may_share ? ceil_div(local_ranks, gpus) : 1));
}

Forecast choose_layout(const Recipe& request, const Job& given) {
  const bool may_share = may_share_prefixes(request.train.share_prefixes, given.model, given.training.second.get(),
                                            given.workload.longest_text(), given.training.objective.router_weight > 0);
  const Workload workload = may_share ? given.workload : given.workload.without_sharing();
  Job job = with_workload(given, workload);
  job.machine.gpu = job.training.arithmetic.on_gpu();
  check_settings(request.parallel, job);
  check_optimizer(job.training.optimizer);
  check_can_be_exact(request, job.training);
  const int64_t limit = memory_limit(request, job);
  // Beyond this a run would fail to allocate, whatever its recipe says. On a GPU the recipe's limit is not the host's.
  launch::Ulimit ulimit = memory_ulimit(job);
  if (job.machine.gpu || ulimit.bytes >= limit) ulimit = {};
  Recipe bounded = job.training.arithmetic.exact ? with_exact_batching(request, workload) : request;
  bounded.parallel.memory_limit = std::min(limit, ulimit.bytes);
  bounded.parallel.offload_dir = request.parallel.offload_dir.value_or(job.training.output.string());

  Candidate chosen = with_fewest_recomputed(search(bounded, job), request, job);
  const Shadow shadow = place_shadow(request, chosen, job);
  std::vector<std::string> warnings = layout_warnings(request, chosen, job);
  const DiskUse disks = check_disks(request, chosen.layout, chosen.footprint, job);
  if (!disks.warning.empty()) warnings.push_back(disks.warning);
  const bool fits = fits_memory(chosen, job);
  if (fits) std::ranges::move(slowdowns(request, chosen, job, ulimit.name), std::back_inserter(warnings));
  Plan plan{job.training, chosen.layout, chosen.engine, shadow};
  note_idle_ranks(plan, job, warnings);
  // Otherwise it stays auto, as it would hold back a copy of the recipe with a larger batch.
  if (chosen.sampling_batch < job.workload.sampling_batch()) plan.objective.sampling_batch = chosen.sampling_batch;
  return {.plan = std::move(plan),
          .machine = job.machine,
          .footprint = chosen.footprint,
          .workload = std::make_shared<Workload>(job.workload.sampling_at_once(chosen.sampling_batch)),
          .trained_parameters = job.model.trained_parameter_count(),
          .disk_bytes = disks.bytes,
          .obstacle = fits ? disks.obstacle : memory_obstacle(bounded, chosen, job, ulimit.name),
          .warnings = std::move(warnings)};
}

}  // namespace shardtune::planning
