#include "train/train.h"

#include <algorithm>

#include "base/log.h"
#include "base/profile.h"
#include "base/quantity.h"
#include "checkpoint/screening.h"
#include "launch/device.h"
#include "launch/elastic_agent.h"
#include "launch/launcher.h"
#include "launch/process_limits.h"
#include "launch/rank_meeting.h"
#include "launch/stop_request.h"
#include "plan/plan_report.h"
#include "train/announcements.h"
#include "train/replica_settings.h"
#include "train/restarts.h"
#include "train/shadow_options.h"
#include "train/training_loop.h"

namespace shardtune::training {
namespace {

using std::chrono::milliseconds;

void train_on_own_device(const PreparedRun& run, const launch::Launch& launch, comm::Group& group) {
  launch::leave_note_with_agent();
  auto* const watched = dynamic_cast<comm::WatchedGroup*>(&group);
  const launch::GpuFaultOptions faults{
      .timeout = milliseconds(run.plan.fault_tolerance.gpu_timeout_ms),
      .what_would_fit = [&](int64_t free_bytes) { return run.what_would_fit(free_bytes); }};
  launch::on_own_device(run.plan.arithmetic.device, launch, faults, group,
                        [&](comm::Group& linked) { run_training(run, launch, linked, watched); });
}

// Rank 0 plans for all, and so must go by the rank that has the least memory.
recipe::Recipe with_least_memory(comm::Group& group, recipe::Recipe recipe, const launch::Launch& launch,
                                 int64_t kept_bytes) {
  constexpr int64_t kNoSay = std::numeric_limits<int64_t>::max();
  int64_t own = kNoSay;
  launch::check_together(group, [&] {
    if (recipe.parallel.memory_limit || launch::resolve_device(recipe.device) != recipe::Device::kCpu) return;
    own = planning::usual_memory_limit(launch.local_ranks, kept_bytes);
    // Rank 0's planner applies its own ulimit, and can then name it.
    if (group.rank() != 0)
      own = std::min(own, launch::memory_within_ulimit(launch.local_ranks, recipe.fault_tolerance.is_replica()).bytes);
  });
  const int64_t least = std::ranges::min(group.gather(own));
  if (own != kNoSay) recipe.parallel.memory_limit = least;
  return recipe;
}

void start_reporting(const report::Reporter& reporter, const PreparedRun& run) {
  using enum report::Start;
  reporter.follow(run.output(), run.already_finished  ? kAlreadyFinished
                                : run.first_step == 1 ? kFromStepOne
                                                      : kResumed);
}

// As one of ranks that were started apart. Rank 0 prepares the run, and the others follow it.
void join_and_train(const recipe::Recipe& recipe, const launch::Launch& launch, comm::Group& group,
                    const shadow::KeeperAddress& keeper, const report::Reporter& reporter) {
  const bool leads = group.rank() == 0;
  std::optional<PreparedRun> run;
  launch::check_same_recipe(group, recipe);
  // The profile is of all ranks, whichever was asked for it.
  if (std::ranges::count(group.gather(char{profile::requested()}), 1) > 0) profile::request();
  const shadow::Survey shadows = shadow::survey_keepers(keeper, group);
  const recipe::Recipe for_all_hosts = with_least_memory(group, recipe, launch, shadows.kept_bytes);
  launch::check_together(group, [&] {
    checkpoint::with_screening(
        group, launch::threads_per_rank(launch.local_ranks), [&](const checkpoint::Screening& screening) {
          // Only a run with checkpoints must have one output for all hosts.
          run.emplace(
              PreparedRun::lead(for_all_hosts, launch, shadows, recipe.checkpoint.every != 0 ? screening : nullptr));
        });
  });
  if (run) start_reporting(reporter, *run);
  // A run that has finished needs no followers.
  const std::string briefing = group.broadcast(run && !run->already_finished ? run->briefing() : "");
  if (!briefing.empty()) {
    launch::check_together(group, [&] {
      if (!leads) run.emplace(PreparedRun::follow(recipe, briefing, launch, shadows));
    });
  }
  if (!run) return;
  if (!run->already_finished && recipe.checkpoint.every != 0) run::check_shared_output(group, run->output());
  announce(*run, launch);
  if (!run->already_finished) train_on_own_device(*run, launch, group);
  show_how_to_try(*run);
}

fs::path train_once(const recipe::Recipe& recipe, const launch::Launch& launch, const shadow::KeeperAddress& keeper,
                    const report::Reporter& reporter) {
  if (!launch.starts_all()) {
    // A process that forks must catch them first, to share them. A lone rank stays easy to end while it waits.
    if (launch.forks()) launch::catch_stop_signals();
    launch::run_ranks(launch, [&](comm::Group& group) {
      if (!launch.forks()) launch::catch_stop_signals();
      const Start start = agree_on_start(group, recipe, launch);
      join_and_train(start.recipe, start.launch, group, keeper, reporter);
    });
    return result_folder(recipe);
  }

  comm::Alone launcher;
  const PreparedRun run = PreparedRun::lead(recipe, launch, shadow::survey_keepers(keeper, launcher));
  announce(run, launch);
  start_reporting(reporter, run);
  if (!run.already_finished) {
    launch::catch_stop_signals();
    launch::run_ranks(launch, [&](comm::Group& group) { train_on_own_device(run, launch, group); });
  }
  show_how_to_try(run);
  return run.result();
}

}  // namespace

fs::path train(const recipe::Recipe& given, const launch::Launch& launch) {
  report::Reporter reporter(launch.first_rank == 0 ? given.report : recipe::ReportOptions(),
                            /*has_local_replicas=*/false);
  return reporter.report([&] { return train_for(reporter, given, launch); });
}

fs::path train_for(const report::Reporter& reporter, const recipe::Recipe& given, const launch::Launch& launch) {
  recipe::Recipe recipe;
  launch::check_before_meeting(launch, [&] {
    launch::require_device(given.device, launch);
    recipe = with_replica_settings(given);
    check_replica_settings(recipe, launch);
    if (!launch.starts_all()) planning::require_training_data(recipe);
    launch::require_open_files(launch, launch::resolve_device(given.device) == recipe::Device::kCuda);
  });
  shadow::KeeperProcess own_keeper;
  shadow::KeeperAddress keeper;
  fs::path result =
      train_with_restarts(recipe, launch, [&](const recipe::Recipe& request, const launch::Launch& ranks) {
        keeper = start_keeper(recipe, ranks, own_keeper);
        return train_once(request, ranks, keeper, reporter);
      });
  if (launch.has_elastic_agent) shadow::end_keeper(keeper);
  return result;
}

planning::Forecast forecast(const recipe::Recipe& given, int ranks_per_host, int hosts, bool restarts) {
  const recipe::Recipe request = with_replica_settings(given);
  return planning::predict(request, ranks_per_host, hosts,
                           run::RunFolder::checkpoints_of(planning::output_folder(request)).path(), restarts);
}

fs::path result_folder(const recipe::Recipe& request) {
  return run::RunFolder::result_of(planning::output_folder(request), request.trains_adapter());
}

}  // namespace shardtune::training
