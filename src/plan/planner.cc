#include "plan/planner.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <functional>
#include <ranges>

#include "base/quantity.h"
#include "base/spelling.h"
#include "base/torch_library.h"
#include "launch/free_space.h"
#include "launch/process_limits.h"
#include "ops/gpu.h"
#include "optim/optimizer.h"
#include "plan/disk_use.h"
#include "plan/optimizer_settings.h"
#include "plan/sharing.h"

namespace shardtune::planning {
namespace {

using recipe::Recipe;
using shard::Offload;
using shard::Strategy;

// The most of the softmax that is kept for the head's own gradient, which otherwise costs one more matmul.
constexpr int64_t kKeptSoftmaxBytes = int64_t{256} << 20;
constexpr int64_t kKeptSoftmaxBytesOnGpu = int64_t{4} << 30;
// From so many tokens in a pass on, rounding the weights for each visit costs little beside their matmuls.
constexpr double kTokensToRoundOnUse = 768;
// The percentage of the free memory that a run takes unasked. The rest covers the plan's error.
constexpr int64_t kUsableShare = 95;
// The percentage of its planned memory that a run is advised to keep to after it ran out all the same.
constexpr int64_t kShareAfterWrongPlan = 85;
// Layouts this close in speed count as equally fast, and the one with the least memory is chosen.
constexpr double kAsFast = 1.02;
// Hybrid sharding with a copy on each host is taken unless another layout is faster by more than this. The rate between
// hosts is the least certain figure, and it alone needs that network only once in a step, and not to go forward.
constexpr double kMarginForCopyOnHost = 1.1;
// What parallel.bucket_size=auto is on CPUs. Stored recipes may spell it out.
constexpr int64_t kCpuBucketBytes = int64_t{16} << 20;

// A layout that is being weighed.
struct Candidate {
  Layout layout;
  EngineOptions engine;
  Footprint footprint;
  int64_t sampling_batch = 0;
};

// Where what a layout keeps between uses goes.
struct Offloads {
  Offload state;  // Weights, gradients and optimizer state.
  Offload activations;
};

Job with_workload(const Job& job, const Workload& workload) {
  return {job.training, job.model, workload, job.machine, job.checkpoints, job.data_bytes};
}

// The value that was given, or else all that `auto` tries.
template <typename T>
std::vector<T> choices(const std::optional<T>& given, std::vector<T> tried) {
  return given ? std::vector{*given} : std::move(tried);
}

template <typename Condition>
bool any_parameter(const model::Architecture& model, const Condition& holds) {
  return std::ranges::any_of(model.units,
                             [&](const unit::Unit& unit) { return std::ranges::any_of(unit.parameters, holds); });
}

// The controls that were changed from their defaults, but have no meaning in this layout.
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

Candidate measure(const Layout& layout, const Job& job, bool keeps_int8 = false) {
  const Training& training = job.training;
  EngineOptions engine = engine_options(training.arithmetic, layout, training.optimizer);
  engine.second = training.second;
  if (job.workload.shares()) share_prefixes(engine);
  engine.store.second_rate = second_rate_tensors(training.optimizer, job.model);
  const Demand& demand = job.workload.demand(engine.batching);
  engine.answers = job.workload.answers();
  engine.store.holds_round = layout.hold_weights.value_or(false) && demand.answers.requests > 0;
  engine.store.keeps_int8 = keeps_int8;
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
  decoder.kept_ids = decoder.recompute ? 0
                                       : (engine.store.on_gpu ? kKeptSoftmaxBytesOnGpu : kKeptSoftmaxBytes) /
                                             bytes_of(decoder.compute) / tokens;
  if (training.fault_tolerance.is_replica()) torch_library::load();  // For Gloo, so that it is counted.
  Footprint footprint = Footprint::of(job.model, engine, demand, job.machine, job.data_bytes);
  if (training.fault_tolerance.is_replica()) footprint.add_replica(engine.store);
  return {layout, engine, footprint, job.workload.sampling_batch()};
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
    const int64_t most_per_pass = !recompute ? 1 : given.train.recompute || given.train.recomputed_layers ? 2 : 64;
    for (const int64_t tokens : choices(given.train.micro_batch_tokens, sizes)) {
      for (const int64_t per_pass : choices(given.train.micro_batches_per_pass, {1, 2, 4, 8, 16, 32, 64})) {
        if (per_pass > most_per_pass && !given.train.micro_batches_per_pass) break;
        layout.batching = {tokens, per_pass};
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

int64_t limited_bytes(const Candidate& candidate, const Job& job) {
  return job.machine.gpu ? candidate.footprint.peak_device_bytes() : candidate.footprint.peak_host_bytes();
}

bool fits_memory(const Candidate& candidate, const Job& job) {
  return limited_bytes(candidate, job) <= candidate.layout.memory_limit;
}

launch::Ulimit memory_ulimit(const Job& job) {
  return launch::memory_within_ulimit(job.machine.local_ranks, job.training.fault_tolerance.is_replica());
}

// What a GPU offloads to the host must fit there too.
bool fits_host(const Candidate& candidate, const Job& job) {
  if (!job.machine.gpu || job.machine.is_elsewhere()) return true;
  const int64_t room = std::min(usual_memory_limit(job.machine.local_ranks), memory_ulimit(job).bytes);
  return candidate.footprint.peak_host_bytes() <= room;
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

// Gives what memory is left to the copies of the weights that make sampling faster.
Candidate with_copies_for_sampling(Candidate chosen, const Job& job) {
  if (chosen.footprint.sampled_at_once == 0) return chosen;
  Layout holding = chosen.layout;
  holding.hold_weights = chosen.layout.hold_weights.value_or(true);
  chosen.layout.hold_weights = chosen.engine.store.holds_round;
  for (const bool keeps_int8 : {false, true}) {
    if (!*holding.hold_weights || (keeps_int8 && !chosen.engine.decoder.int8)) break;
    if (Candidate more = measure(holding, job, keeps_int8); fits_memory(more, job)) chosen = std::move(more);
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

// Offloads only if nothing else fits. A run that samples at every step first tries to hold the weights for that, since
// to fetch them for each token would cost more than any choice of layout does.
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

// Gives what memory is left to the highest layers, which then need no recomputation.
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
    Candidate tried = measure(layout, with_workload(job, workload), chosen.engine.store.keeps_int8);
    const bool fits = fits_memory(tried, job);
    (fits ? enough : too_few) = count;
    if (fits) chosen = std::move(tried);
  }
  return chosen;
}

// Requests that leave more and more to the planner, beginning with what costs least to give up.
std::vector<Recipe> freer_requests(Recipe request) {
  std::vector<Recipe> all;
  Recipe fewer_texts = request;
  fewer_texts.objective.sampling_batch.reset();
  request.train.recompute.reset();
  request.train.recomputed_layers.reset();
  request.train.micro_batch_tokens.reset();
  request.train.micro_batches_per_pass.reset();
  all.push_back(request);
  if (std::exchange(request.objective.sampling_batch, std::nullopt)) all.insert(all.end(), {fewer_texts, request});
  request.parallel = {.offload = request.parallel.offload,
                      .offload_dir = request.parallel.offload_dir,
                      .memory_limit = request.parallel.memory_limit};
  all.push_back(request);
  request.parallel.offload.reset();
  all.push_back(request);
  request.parallel.overlap = false;
  all.push_back(request);
  return all;
}

// Given settings to change, with their new values. Empty if no change is enough.
std::vector<std::string> changes_that_fit(const Recipe& given, const Job& job) {
  for (const Recipe& freer : freer_requests(given)) {
    const Candidate found = search(freer, job);
    if (!fits_memory(found, job)) continue;
    const std::vector<recipe::KeyValue> before = recipe::key_values(given);
    Recipe changed = with_layout(given, found.layout);
    if (found.sampling_batch < job.workload.sampling_batch()) changed.objective.sampling_batch = found.sampling_batch;
    const std::vector<recipe::KeyValue> after = recipe::key_values(changed);
    std::vector<std::string> changes;
    for (size_t i = 0; i < before.size(); ++i) {
      if (before[i].value != "auto" && before[i].value != after[i].value)
        changes.push_back(after[i].key + "=" + after[i].value);
    }
    return changes;
  }
  return {};
}

// The largest power of two, from 128 on, with which the run fits as it is given.
std::optional<int64_t> length_that_fits(const Recipe& given, const Job& job) {
  for (auto length = static_cast<int64_t>(std::bit_floor<uint64_t>(job.workload.longest_sample() - 1)); length >= 128;
       length /= 2) {
    const Workload cut = job.workload.cut_at(length);
    const Job shorter = with_workload(job, cut);
    if (fits_memory(search(given, shorter), shorter)) return length;
  }
  return std::nullopt;
}

std::string shorter_samples(int64_t length) {
  return fmt::format("data.max_length={}, which cuts the longer samples", length);
}

// `ulimit` is empty unless it is what set the limit.
std::string memory_obstacle(const Recipe& given, const Candidate& smallest, const Job& job, const std::string& ulimit) {
  const std::vector<std::string> changes = changes_that_fit(given, job);
  const int64_t needed = limited_bytes(smallest, job);
  const int64_t limit = given.parallel.memory_limit.value_or(0);
  std::vector<std::string> fixes = {ulimit.empty() ? fmt::format("a limit of {}MiB", ceil_div(needed, 1 << 20))
                                                   : "a higher ulimit"};
  const std::optional<int64_t> length = length_that_fits(given, job);
  if (length) fixes.push_back(shorter_samples(*length));
  if (!changes.empty()) fixes.insert(fixes.begin(), fmt::format("{}", fmt::join(changes, " ")));
  return fmt::format("the run needs at least {} of memory for each rank, and {} {}; it would fit with {}{}",
                     format_bytes(needed), ulimit.empty() ? "parallel.memory_limit is" : ulimit + " leaves",
                     format_bytes(limit), fmt::join(fixes, ", or with "),
                     !changes.empty() || job.model.adapter ? "" : ", and needs less with LoRA (lora.rank=16)");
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

void note_slow_sampling(const Recipe& request, const Candidate& chosen, const Job& job,
                        std::vector<std::string>& warnings) {
  const std::string limit = format_bytes(chosen.layout.memory_limit);
  if (chosen.sampling_batch < job.workload.sampling_batch()) {
    warnings.push_back(fmt::format("the cache for {} does not fit in {} for each rank, so it samples {} at once",
                                   counted(job.workload.sampling_batch(), "text"), limit, chosen.sampling_batch));
  }
  if (chosen.sampling_batch > 0 && !chosen.footprint.holds_round && !request.parallel.hold_weights) {
    warnings.push_back(fmt::format(
        "all the weights do not fit in {} for each rank, so sampling fetches them for each token, which is much slower",
        limit));
  }
}

int64_t memory_limit(const Recipe& request, const Job& job) {
  if (request.parallel.memory_limit) return *request.parallel.memory_limit;
  if (job.machine.is_elsewhere())
    throw InputError("say how much memory each GPU has, as in parallel.memory_limit=80GiB");
  return job.machine.gpu ? usual_gpu_memory_limit(job.machine.local_ranks)
                         : usual_memory_limit(job.machine.local_ranks);
}

int64_t usable_share(int64_t free_bytes) { return std::max<int64_t>(free_bytes * kUsableShare / 100 >> 20, 1) << 20; }

}  // namespace

std::string what_would_fit(const Plan& plan, const Job& job, int64_t available_bytes) {
  const int64_t planned = limited_bytes(measure(plan.layout, job, plan.engine.store.keeps_int8), job);
  // With as much as was planned, it is the plan that was wrong, and nobody knows by how much.
  const int64_t room = std::min(available_bytes, planned * kShareAfterWrongPlan / 100);
  Recipe request = as_recipe(plan);
  request.parallel.memory_limit = usable_share(room);
  std::vector<std::string> fixes;
  // The limit keeps the remaining `auto`s from taking up the room again.
  const std::string limit = fmt::format("parallel.memory_limit={}MiB", *request.parallel.memory_limit >> 20);
  if (const std::vector<std::string> changes = changes_that_fit(request, job); !changes.empty())
    fixes.push_back(fmt::format("{} {}", limit, fmt::join(changes, " ")));
  if (const std::optional<int64_t> length = length_that_fits(request, job))
    fixes.push_back(fmt::format("{} {}", limit, shorter_samples(*length)));
  if (fixes.empty()) fixes.emplace_back(job.model.adapter ? "more GPUs" : "more GPUs, or with LoRA (lora.rank=16)");
  return fmt::format(
      "the plan expected {}{}; it should fit with {}", format_bytes(planned),
      available_bytes < planned ? fmt::format(", and only {} is there", format_bytes(available_bytes)) : "",
      fmt::join(fixes, ", or with "));
}

int64_t usual_memory_limit(int local_ranks) { return usable_share(launch::free_memory() / local_ranks); }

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
  const int64_t limit = memory_limit(request, job);
  // Beyond this a run would fail to allocate, whatever its recipe says. On a GPU the recipe's limit is not the host's.
  launch::Ulimit ulimit = memory_ulimit(job);
  if (job.machine.gpu || ulimit.bytes >= limit) ulimit = {};
  Recipe bounded = request;
  bounded.parallel.memory_limit = std::min(limit, ulimit.bytes);
  bounded.parallel.offload_dir = request.parallel.offload_dir.value_or(job.training.output.string());

  const Candidate chosen = with_fewest_recomputed(search(bounded, job), request, job);
  const int64_t trained = job.model.trained_parameter_count();
  std::vector<std::string> warnings = layout_warnings(request, chosen, job);
  const DiskUse disks =
      check_disks(chosen.layout, chosen.footprint, job, trained * bytes_of(save_type(request, job.model)));
  if (!disks.warning.empty()) warnings.push_back(disks.warning);
  const bool fits = fits_memory(chosen, job);
  if (fits && !request.parallel.offload && chosen.layout.offload == Offload::kDisk) {
    warnings.push_back(
        fmt::format("the run does not fit in {} for each rank{}, so it offloads to disk, which is slower{}",
                    format_bytes(chosen.layout.memory_limit),
                    ulimit.name.empty() ? "" : ", which is what " + ulimit.name + " leaves",
                    job.model.adapter ? "" : "; LoRA (lora.rank=16) needs far less"));
  }
  if (fits && !request.parallel.offload_activations && chosen.layout.offload_activations == Offload::kDisk) {
    warnings.push_back(fmt::format("the activations do not fit in {} for each rank, so the layers' inputs go to disk",
                                   format_bytes(chosen.layout.memory_limit)));
  }
  if (fits) note_slow_sampling(request, chosen, job, warnings);
  Plan plan{job.training, chosen.layout, chosen.engine};
  // Otherwise it stays auto, as it would hold back a copy of the recipe with a larger batch.
  if (chosen.sampling_batch < job.workload.sampling_batch()) plan.objective.sampling_batch = chosen.sampling_batch;
  return {.plan = std::move(plan),
          .machine = job.machine,
          .footprint = chosen.footprint,
          .workload = std::make_shared<Workload>(job.workload.sampling_at_once(chosen.sampling_batch)),
          .trained_parameters = trained,
          .disk_bytes = disks.bytes,
          .obstacle = fits ? disks.obstacle : memory_obstacle(bounded, chosen, job, ulimit.name),
          .warnings = std::move(warnings)};
}

}  // namespace shardtune::planning
