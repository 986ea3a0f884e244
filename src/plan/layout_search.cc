#include "plan/layout_search.h"

#include <algorithm>
#include <functional>
#include <ranges>

#include "ops/tuned/bf16_matmul.h"
#include "plan/layout_warnings.h"

namespace shardtune::planning {
namespace {

using recipe::Recipe;
using shard::Offload;
using shard::Strategy;

// Layouts this close in speed count as equally fast, and the one with the least memory is chosen.
constexpr double kAsFast = 1.02;
// Hybrid sharding with a copy on each host is taken unless another layout is faster by more than this. The rate between
// hosts is the least certain figure, and it alone needs that network only once in a step, and not to go forward.
constexpr double kMarginForCopyOnHost = 1.1;

// Where what a layout keeps between uses goes.
struct Offloads {
  Offload state;  // Weights, gradients and optimizer state.
  Offload activations;
};

// The value that was given, or else all that `auto` tries.
template <typename T>
std::vector<T> choices(const std::optional<T>& given, std::vector<T> tried) {
  return given ? std::vector{*given} : std::move(tried);
}

// Zero unless all hosts have as many ranks.
int64_t equal_hosts(const Machine& machine) {
  return machine.ranks % machine.local_ranks == 0 ? machine.ranks / machine.local_ranks : 0;
}

// What parallel.replicas=auto tries: on GPUs, each way to give every copy the same number of whole hosts.
std::vector<int64_t> replica_counts(Strategy strategy, const Machine& machine) {
  std::vector<int64_t> counts = {1};
  const int64_t hosts = machine.gpu && strategy != Strategy::kNoShard ? equal_hosts(machine) : 0;
  for (int64_t count = 2; count <= hosts; ++count) {
    if (hosts % count == 0 && count < machine.ranks) counts.push_back(count);
  }
  return counts;
}

// Adds `layout` in each way of cutting up a step that the request's `auto`s allow.
void add_batchings(const Recipe& given, Layout layout, const Job& job, std::vector<Candidate>& all) {
  std::vector<int64_t> sizes = {1024, 2048, 4096, 512, 256};
  if (job.machine.gpu) sizes.insert(sizes.begin(), {8192, 16384});
  // A long prefix needs room for several samples beside it.
  while (job.workload.shares() && std::ranges::max(sizes) < 2 * job.workload.longest_sample())
    sizes.push_back(2 * std::ranges::max(sizes));
  const bool exact = job.training.arithmetic.exact;
  // The layers' inputs are a small part of the activations until the rest are recomputed.
  const bool is_short_of_memory = layout.offload_activations != Offload::kNone && !given.parallel.offload_activations;
  const bool must_recompute = is_short_of_memory || given.train.recomputed_layers;
  for (const bool recompute :
       choices(given.train.recompute, must_recompute ? std::vector{true} : std::vector{false, true})) {
    layout.recompute = recompute;
    const bool recomputes_some =
        recompute && given.train.recomputed_layers.value_or(INT64_MAX) < recomputable_layers(job.model);
    layout.recomputed_layers = recomputes_some ? given.train.recomputed_layers : std::nullopt;
    // Someone who asks for recomputation wants memory back, so a pass then keeps well below what it saves.
    const int64_t when_recomputing = given.train.recompute || given.train.recomputed_layers ? 2 : 64;
    const int64_t most_per_pass = recompute && !exact ? when_recomputing : 1;
    for (const int64_t tokens : choices(given.train.micro_batch_tokens, sizes)) {
      for (const int64_t per_pass : choices(given.train.micro_batches_per_pass, {1, 2, 4, 8, 16, 32, 64})) {
        if (per_pass > most_per_pass && !given.train.micro_batches_per_pass) break;
        layout.batching = {tokens, per_pass, exact};
        all.push_back(measure(layout, job));
        const bool is_whole_step = job.workload.demand(layout.batching).passes < 1.001;
        if (is_whole_step) break;
      }
    }
  }
}

// Every layout with this offload that the request's `auto`s allow, from the leanest sharding to none.
std::vector<Candidate> candidates(const Recipe& given, Offloads offload, const Job& job) {
  std::vector strategies = {Strategy::kOptimGradsParams, Strategy::kOptimGrads, Strategy::kOptim, Strategy::kNoShard};
  if (job.machine.ranks == given.parallel.replicas.value_or(1)) strategies = {Strategy::kNoShard};
  std::vector<Candidate> all;
  std::optional<size_t> fewest_idle;
  Layout layout = Layout::of(given.train, given.parallel);
  layout.share_prefixes = given.train.share_prefixes.value_or(job.workload.shares());
  layout.offload = offload.state;
  layout.offload_activations = offload.activations;
  for (const Strategy strategy : choices(given.parallel.sharding, strategies)) {
    layout.sharding = strategy;
    // `auto` never takes the meaning from a control that was set.
    const size_t idle = idle_controls(layout, job).size();
    if (idle > fewest_idle.value_or(idle)) continue;
    fewest_idle = idle;
    for (const int64_t replicas : choices(given.parallel.replicas, replica_counts(strategy, job.machine))) {
      Layout with_copies = layout;
      with_copies.replicas = replicas;
      add_batchings(given, with_copies, job, all);
    }
  }
  return all;
}

// Of layouts that fit: the one with the least memory among the fastest.
Candidate best_of(std::vector<Candidate> left, const Job& job) {
  const auto least_time = [](auto&& some) {
    return std::ranges::min(some | std::views::transform([](const Candidate& one) { return one.footprint.seconds; }));
  };
  const auto has_copy_on_each_host = [&](const Candidate& one) {
    return job.machine.gpu && one.layout.replicas > 1 && one.layout.replicas == equal_hosts(job.machine);
  };
  auto hybrids = left | std::views::filter(has_copy_on_each_host);
  if (!hybrids.empty() && least_time(hybrids) <= kMarginForCopyOnHost * least_time(left))
    std::erase_if(left, std::not_fn(has_copy_on_each_host));
  const double most_time = kAsFast * least_time(left);
  std::erase_if(left, [&](const Candidate& one) { return one.footprint.seconds > most_time; });
  return std::ranges::min(left, {}, [&](const Candidate& one) { return limited_bytes(one, job); });
}

// In bf16, only our own panels read a packed weight. Without a dot instruction, packing is little beside their
// arithmetic.
bool gains_by_packed_weights(const Candidate& candidate) {
  const EngineOptions& engine = candidate.engine;
  if (engine.decoder.int8) return true;
  return engine.decoder.compute == ops::DType::kBF16 && !engine.store.on_gpu &&
         engine.kernels == recipe::KernelChoice::kTuned && ops::has_bf16_instructions() &&
         ops::tuned::decodes_in_bf16_panels(candidate.footprint.sampled_at_once);
}

// Gives what memory is left to the copies of the weights that make sampling faster.
Candidate with_copies_for_sampling(Candidate chosen, const Job& job) {
  if (chosen.footprint.sampled_at_once == 0) return chosen;
  Layout holding = chosen.layout;
  holding.hold_weights = chosen.layout.hold_weights.value_or(true);
  chosen.layout.hold_weights = chosen.engine.store.holds_round;
  for (const bool keeps_packed : {false, true}) {
    if (!*holding.hold_weights || (keeps_packed && !gains_by_packed_weights(chosen))) break;
    if (Candidate more = measure(holding, job, keeps_packed); fits_memory(more, job)) chosen = std::move(more);
  }
  return chosen;
}

// The best layout with this offload if any fits, and otherwise the smallest.
struct Choice {
  Candidate candidate;
  bool fits = false;
};

Choice choose_among(const Recipe& given, Offloads offload, const Job& job) {
  std::vector<Candidate> left = candidates(given, offload, job);
  Candidate smallest = std::ranges::min(left, {}, [&](const Candidate& one) { return limited_bytes(one, job); });
  std::erase_if(left, [&](const Candidate& one) { return !fits_memory(one, job); });
  // Disk is next, unless offload was given.
  if ((offload.state == Offload::kCpu && !given.parallel.offload) ||
      (offload.activations == Offload::kCpu && !given.parallel.offload_activations))
    std::erase_if(left, [&](const Candidate& one) { return !fits_host(one, job); });
  if (left.empty()) return {std::move(smallest)};
  return {with_copies_for_sampling(best_of(std::move(left), job), job), /*fits=*/true};
}

// The same, with objective.sampling_batch=auto halved until the cache fits.
Choice choose_with_any_cache(const Recipe& given, Offloads offload, const Job& job) {
  Choice choice = choose_among(given, offload, job);
  if (given.objective.sampling_batch) return choice;
  for (int64_t texts = job.workload.sampling_batch() / 2; texts > 0 && !fits_memory(choice.candidate, job);
       texts /= 2) {
    const Workload fewer = job.workload.sampling_at_once(texts);
    choice.candidate = measure(choice.candidate.layout, with_workload(job, fewer));
    if (fits_memory(choice.candidate, job)) return choose_among(given, offload, with_workload(job, fewer));
  }
  return choice;
}

// What the request allows, with the slower memories last. Into each the activations go first, as they travel less.
std::vector<Offloads> offloads_to_try(const Recipe& given, const Job& job) {
  const std::vector places = job.machine.gpu ? std::vector{Offload::kNone, Offload::kCpu, Offload::kDisk}
                                             : std::vector{Offload::kNone, Offload::kDisk};
  const std::vector for_activations = given.train.recompute.value_or(true) ? places : std::vector{Offload::kNone};
  std::vector<Offloads> all;
  for (const Offload state : choices(given.parallel.offload, places)) {
    for (const Offload activations : choices(given.parallel.offload_activations, for_activations))
      all.push_back({state, activations});
  }
  std::ranges::stable_sort(all, {}, [](const Offloads& one) { return std::max(one.state, one.activations); });
  return all;
}

}  // namespace

// A run that samples at every step first tries to hold the weights for that, since to fetch them for each token would
// cost more than any choice of layout does.
Candidate search(const Recipe& given, const Job& job) {
  const auto memory = [&](const Candidate& one) { return limited_bytes(one, job); };
  std::vector requests = {given};
  if (job.workload.sampling_batch() > 0 && !given.parallel.hold_weights)
    requests.insert(requests.begin(), given)->parallel.hold_weights = true;
  std::vector<Candidate> smallest;
  for (const Offloads offload : offloads_to_try(given, job)) {
    for (const Recipe& request : requests) {
      Choice choice = choose_with_any_cache(request, offload, job);
      if (choice.fits) return std::move(choice.candidate);
      smallest.push_back(std::move(choice.candidate));
    }
  }
  return std::ranges::min(smallest, {}, memory);
}

Candidate with_fewest_recomputed(Candidate chosen, const Recipe& request, const Job& job) {
  const auto is_asked_for = [](std::optional<Offload> offload) {
    return offload.value_or(Offload::kNone) != Offload::kNone;
  };
  // Someone who asks for offload wants memory back, unless they say how much there is.
  const bool saves_memory = !request.parallel.memory_limit && (is_asked_for(request.parallel.offload) ||
                                                               is_asked_for(request.parallel.offload_activations));
  if (!chosen.layout.recompute || request.train.recompute || request.train.recomputed_layers || saves_memory ||
      !fits_memory(chosen, job))
    return chosen;
  const Workload workload = job.workload.sampling_at_once(chosen.sampling_batch);
  Layout layout = chosen.layout;
  for (int64_t too_few = -1, enough = recomputable_layers(job.model); enough - too_few > 1;) {
    const int64_t count = too_few + (enough - too_few) / 2;
    layout.recompute = count > 0;
    layout.recomputed_layers = count > 0 ? std::optional(count) : std::nullopt;
    Candidate tried = measure(layout, with_workload(job, workload), chosen.engine.store.keeps_packed);
    const bool fits = fits_memory(tried, job);
    (fits ? enough : too_few) = count;
    if (fits) chosen = std::move(tried);
  }
  return chosen;
}

}  // namespace shardtune::planning
