#include "job/restarts.h"

#include <thread>

#include "base/log.h"
#include "base/quantity.h"
#include "job/child.h"
#include "job/launcher.h"
#include "job/stop_request.h"

namespace shardtune::job {
namespace {

// Until the other hosts have seen the loss too, new ranks would meet their old ones.
constexpr auto kOtherHostsDelay = std::chrono::seconds(3);

void set_ranks(Launch& launch, int ranks) { launch.ranks = launch.own_ranks = launch.local_ranks = ranks; }

// To the other hosts any failure here looks like a crash, after which they would wait for this one to restart.
void call_off_restart(Launch launch, const std::string& error) {
  log::info("telling the other hosts not to restart");
  std::this_thread::sleep_for(kOtherHostsDelay);
  launch.final_error = error;
  try {
    run_ranks(launch, [](comm::Group& /*group*/) {});
  } catch (const Stopped&) {
    return;
  } catch (const std::runtime_error& failure) {
    log::warn("the other hosts were not told: {}", failure.what());
  }
}

}  // namespace

void prepare_restart(recipe::Recipe& recipe, Launch& launch, const std::string& cause) {
  if (recipe.checkpoint.resume == "none") recipe.checkpoint.resume = "auto";
  launch.restart_cause = cause;
}

fs::path train_with_restarts(recipe::Recipe recipe, Launch launch,
                             const std::function<fs::path(const recipe::Recipe&, const Launch&)>& train_once) {
  if (launch.max_restarts == 0) return train_once(recipe, launch);
  launch.longest_silence = std::chrono::milliseconds(recipe.fault_tolerance.timeout_ms);
  int ranks_before = launch.ranks;
  for (int restarts = 0;;) {
    try {
      return train_once(recipe, launch);
    } catch (const ProcessLost& loss) {
      if (stop_requested()) throw;
      if (restarts == launch.max_restarts) throw ProcessLost("after {}, {}", counted(restarts, "restart"), loss.what());
      ranks_before = launch.ranks;
      const int fewer = launch.ranks - static_cast<int>(recipe.parallel.replicas);
      if (fewer >= launch.fewest_ranks.value_or(launch.ranks)) set_ranks(launch, fewer);
      log::warn("{}", loss.what());
      log::info("restart {} of {}, on {}", ++restarts, launch.max_restarts, counted(launch.ranks, "rank"));
      prepare_restart(recipe, launch, loss.what());
      if (!launch.starts_all()) std::this_thread::sleep_for(kOtherHostsDelay);
    } catch (const Stopped&) {
      throw;
    } catch (const RunError& error) {
      if (!launch.starts_all() && restarts < launch.max_restarts && !stop_requested())
        call_off_restart(launch, error.what());
      throw;
    } catch (const InputError& error) {
      if (launch.ranks == ranks_before) throw;
      log::warn("staying on {}, since on fewer {}", counted(ranks_before, "rank"), error.what());
      set_ranks(launch, ranks_before);
      launch.fewest_ranks.reset();
    }
  }
}

}  // namespace shardtune::job
