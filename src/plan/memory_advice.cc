#include "plan/memory_advice.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <bit>

#include "base/quantity.h"
#include "plan/layout_search.h"

namespace shardtune::planning {
namespace {

using recipe::Recipe;

// The percentage of its planned memory that a run is advised to keep to after it ran out all the same.
constexpr int64_t kShareAfterWrongPlan = 85;

// Requests that leave more and more to the planner, beginning with what costs least to give up.
std::vector<Recipe> freer_requests(Recipe request) {
  std::vector<Recipe> all;
  Recipe fewer_texts = request;
  fewer_texts.objective.sampling_batch.reset();
  request.train.recompute.reset();
  request.train.recomputed_layers.reset();
  // Under train.exact this one comes last, since it changes the bits.
  if (!request.train.exact) request.train.micro_batch_tokens.reset();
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
  if (std::exchange(request.train.micro_batch_tokens, std::nullopt)) all.push_back(request);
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

}  // namespace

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

std::string what_would_fit(const Plan& plan, const Job& job, int64_t available_bytes) {
  const int64_t planned = limited_bytes(measure(plan.layout, job, plan.engine.store.keeps_packed), job);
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

}  // namespace shardtune::planning
