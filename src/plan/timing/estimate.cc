#include "plan/timing/estimate.h"

#include <algorithm>
#include <cmath>

#include "base/environment.h"
#include "base/json.h"
#include "base/log.h"
#include "base/quantity.h"
#include "base/wrap.h"
#include "launch/free_space.h"
#include "launch/launcher.h"
#include "ops/cpu.h"
#include "ops/gpu.h"
#include "plan/gpu_cluster.h"
#include "plan/timing/run_work.h"
#include "plan/timing/speed_cache.h"

namespace shardtune::timing {
namespace {

using planning::Forecast;

constexpr double kAutomaticCheckpointSeconds = 600;

std::string obstacle_to_timing(const Forecast& forecast) {
  const planning::Machine& machine = forecast.machine;
  if (!forecast.fits()) return "the run does not fit";
  if (machine.gpu && machine.local_ranks > ops::find_gpus().count) return "the run is for GPUs that this machine lacks";
  if (!machine.gpu && machine.ranks > machine.local_ranks)
    return "the network between the hosts cannot be measured from here";
  if (forecast.plan.fault_tolerance.is_replica()) return "it depends on the other replicas";
  return "";
}

// The ranks of a host are measured as one, with all their threads, since they share its memory's bandwidth.
Speeds speeds_of_a_rank(const Forecast& forecast, const fs::path& folder, const Estimate::SpeedSource& source) {
  const int ranks = forecast.machine.local_ranks;
  const int own = launch::threads_per_rank(ranks);
  const int cores = ops::usable_cores();
  const Setup setup{forecast.plan.arithmetic, std::max(own, std::min(ranks * own, cores)), folder};
  return source(setup).for_one_of(ranks, cores, forecast.machine.gpu);
}

// Only the wait for a disk is hidden behind the passes. On a CPU, copying takes a core from them.
double step_seconds(const Forecast& forecast, const Speeds& speeds) {
  const RunWork& work = *forecast.work;
  const shard::StoreOptions& store = forecast.plan.engine.store;
  const double computing = speeds.time_of(work.passes);
  const double streaming = speeds.time_of(work.streaming);
  const double copying = store.on_gpu ? 0 : speeds.time_of({{kFileCopy, work.streaming[kFileCopy]}});
  const double passes = store.overlap ? std::max(computing + copying, streaming) : computing + streaming;
  const double own = passes + speeds.time_of(work.update);
  if (!store.on_gpu || forecast.machine.ranks == 1) return own;
  return planning::gpu_step_seconds(gpu_network_seconds(forecast.footprint.traffic, store, forecast.machine), own,
                                    store.overlap);
}

// All but the last are written during the next step, which waits for them only before its update.
double checkpoint_seconds(const Forecast& forecast, int64_t steps, double of_a_step, double of_one) {
  const std::optional<int64_t>& every = forecast.plan.checkpoint.every;
  if (every == 0) return 0;
  const double by_clock = std::floor(static_cast<double>(steps - 1) * of_a_step / kAutomaticCheckpointSeconds);
  const int64_t earlier = every ? (steps - 1) / *every : std::min(static_cast<int64_t>(by_clock), steps - 1);
  return of_one + static_cast<double>(earlier) * std::max(of_one - of_a_step, 0.0);
}

void add_times(const Forecast& forecast, const Estimate::SpeedSource& source, Estimate& estimate) {
  const RunWork& work = *forecast.work;
  const planning::Plan& plan = forecast.plan;
  const Speeds speeds = speeds_of_a_rank(forecast, plan.output, source);
  const bool offloads = forecast.footprint.traffic.disk_bytes > 0;
  const double step =
      step_seconds(forecast, offloads ? speeds_of_a_rank(forecast, plan.layout.offload_dir, source) : speeds);
  estimate.seconds_per_million_tokens = 1e6 * step / std::max(work.step_tokens, 1.0);
  if (!work.steps) {
    estimate.why_unknown = "the steps depend on data that could not be read; train.steps would give them";
    return;
  }
  const double sampling = speeds.time_of(work.sampling);
  estimate.seconds = {
      .start = speeds.time_of(work.start),
      .steps = static_cast<double>(*work.steps) * step,
      .sampling = static_cast<double>(*work.steps) * sampling,
      .validation = speeds.time_of(work.validation),
      .checkpoints = checkpoint_seconds(forecast, *work.steps, step + sampling, speeds.time_of(work.checkpoint)),
      .result = speeds.time_of(work.result)};
}

Measurement measure_and_say_so(const Setup& setup) {
  log::status("measuring this machine's speed");
  try {
    const Measurement measurement = measure_speeds(setup);
    log::status("");
    return measurement;
  } catch (const RunError& error) {
    log::status("");
    throw RunError("this machine's speed could not be measured: {}", error.what());
  }
}

// Three digits are more than an estimate has.
double rounded(double seconds) { return std::stod(fmt::format("{:.3g}", seconds)); }

}  // namespace

Estimate Estimate::of(const Forecast& forecast, const SpeedSource& speeds) {
  expect(forecast.work != nullptr, "a forecast whose work was counted");
  Estimate estimate{.steps = forecast.work->steps,
                    .batch = forecast.plan.length.batch,
                    .mean_tokens = forecast.work->mean_tokens,
                    .is_upper_bound = forecast.work->is_upper_bound,
                    .why_unknown = obstacle_to_timing(forecast)};
  try {
    if (estimate.why_unknown.empty()) add_times(forecast, speeds, estimate);
  } catch (const RunError& error) {
    estimate.why_unknown = error.what();
  }
  return estimate;
}

Estimate Estimate::on_this_machine(const Forecast& forecast, std::string_view version) {
  return of(forecast, [&](const Setup& setup) {
    const std::optional<std::string> given = environment_variable(kSpeedsVariable);
    if (given == "none") throw RunError("{} is none", kSpeedsVariable);
    if (given && !fs::is_regular_file(*given))
      throw InputError("{} is {}, which is no file; unset it, or set it to none", kSpeedsVariable, *given);
    if (given) return read_speeds(*given);
    return SpeedCache(SpeedCache::usual_folder()).find(SpeedCache::key_of(setup, version), [&] {
      return measure_and_say_so(setup);
    });
  });
}

std::string Estimate::as_text() const {
  std::string text = steps ? fmt::format("steps: {}\n", format_count(*steps)) : "";
  if (!seconds && seconds_per_million_tokens) {
    return text + fmt::format("time: about {} for each million tokens\n", rough_duration(*seconds_per_million_tokens));
  }
  if (!seconds) return text + wrap_clauses("time: unknown, as " + why_unknown) + "\n";
  std::string line =
      fmt::format("time: {}about {}", is_upper_bound ? "at most " : "", rough_duration(seconds->total()));
  // Only those that a setting can shorten, and only where that is worth it.
  const char* joint = ", with";
  for (const auto& [name, part] : {std::pair{"sampling", seconds->sampling},
                                   {"validation", seconds->validation},
                                   {"checkpoints", seconds->checkpoints}}) {
    if (part < std::max(0.1 * seconds->total(), 1.0)) continue;
    line += fmt::format("{} {} for {}", std::exchange(joint, ", and"), rough_duration(part), name);
  }
  return text + wrap_clauses(line) + "\n";
}

void Estimate::add_to(Json& plan) const {
  plan["steps"] = steps ? Json(*steps) : Json();
  plan["batch"] = batch;
  plan["mean_tokens"] = mean_tokens ? Json(std::llround(*mean_tokens)) : Json();
  plan["seconds"] = seconds ? Json(rounded(seconds->total())) : Json();
  plan["seconds_per_million_tokens"] = seconds_per_million_tokens ? Json(rounded(*seconds_per_million_tokens)) : Json();
  plan["at_most"] = is_upper_bound;
  if (!seconds) {
    plan["unknown_time"] = why_unknown;
    return;
  }
  plan["seconds_by_part"] = {{"start", rounded(seconds->start)},
                             {"steps", rounded(seconds->steps)},
                             {"sampling", rounded(seconds->sampling)},
                             {"validation", rounded(seconds->validation)},
                             {"checkpoints", rounded(seconds->checkpoints)},
                             {"result", rounded(seconds->result)}};
}

std::string rough_duration(double seconds) {
  constexpr double kMinute = 60;
  constexpr double kHour = 60 * kMinute;
  constexpr double kDay = 24 * kHour;
  const auto [unit, name] = seconds < 1.5 * kMinute ? std::pair{1.0, "second"}
                            : seconds < 1.5 * kHour ? std::pair{kMinute, "minute"}
                            : seconds < 2 * kDay    ? std::pair{kHour, "hour"}
                                                    : std::pair{kDay, "day"};
  const double count = std::max(seconds / unit, 1.0);
  const double step = count < 5 && unit > 1 ? 0.5 : count < 20 ? 1 : 5;
  const double near = std::round(count / step) * step;
  return near == std::floor(near) ? counted(std::llround(near), name) : fmt::format("{} {}s", near, name);
}

}  // namespace shardtune::timing
