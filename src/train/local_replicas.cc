#include "train/local_replicas.h"

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <list>
#include <random>
#include <thread>

#include "base/log.h"
#include "base/quantity.h"
#include "base/shared_memory.h"
#include "base/torch_library.h"
#include "base/user_secret.h"
#include "launch/device.h"
#include "launch/freeze_watch.h"
#include "launch/labelled_process.h"
#include "launch/stop_request.h"
#include "plan/planner.h"
#include "quorum/lighthouse.h"
#include "train/output_watch.h"
#include "train/replica_settings.h"
#include "train/restarts.h"
#include "train/train.h"

namespace shardtune::training {
namespace {

using Clock = std::chrono::steady_clock;
using Ending = launch::Child::Ending;

constexpr int kUsualRestarts = 10;
constexpr auto kPollInterval = std::chrono::milliseconds(20);
// Long enough to see the others go on without it.
constexpr auto kRestartDelay = std::chrono::seconds(2);
// For the members of the last quorum to record that they were in it.
constexpr auto kLastQuorumDelay = std::chrono::seconds(2);
// On one host, heartbeats are late only if their sender is.
constexpr quorum::Duration kHeartbeatTimeout{700};

void check_flags(const recipe::Recipe& recipe, const launch::LaunchFlags& flags, const launch::Launch& launch) {
  if (!launch.starts_all()) throw InputError("--local-replicas starts everything on this host; run it by itself");
  if (recipe.fault_tolerance.is_replica() || !recipe.fault_tolerance.replica.empty()) {
    throw InputError(
        "--local-replicas starts its own lighthouse and names the replicas; set fault_tolerance.lighthouse=none and "
        "fault_tolerance.replica=auto");
  }
  if (recipe.fault_tolerance.min_replicas > flags.local_replicas) {
    throw InputError("fault_tolerance.min_replicas is {}; lower it, or raise --local-replicas",
                     recipe.fault_tolerance.min_replicas);
  }
  planning::require_training_data(recipe);
  if (run::RunFolder::holds_run(planning::output_folder(recipe))) {
    const run::RunFolder folder(planning::output_folder(recipe));
    throw InputError("output: {} holds a run without replicas; {}", folder.path().string(), folder.suggest_another());
  }
}

// All its processes descend from this one, so a user with no home to keep a secret in can do with one for this job.
void ensure_secret() {
  try {
    user_secret();
  } catch (const InputError&) {
    std::random_device random;
    setenv(kSecretVariable, fmt::format("{:08x}{:08x}{:08x}{:08x}", random(), random(), random(), random()).c_str(), 1);
  }
}

class LocalJob {
 public:
  LocalJob(const recipe::Recipe& recipe, launch::Launch launch, int replicas, int max_restarts,
           const report::Reporter& reporter)
      : max_restarts_(max_restarts), reporter_(reporter) {
    lighthouse_options_.bind.port = 0;
    lighthouse_options_.rules = {.heartbeat_timeout = kHeartbeatTimeout, .start_replicas = replicas};
    start_lighthouse();
    launch.max_restarts = 0;
    launch.local_ranks *= replicas;
    launch.local_replicas = replicas;
    launch::require_device(recipe.device, launch);
    const recipe::Recipe shared = as_local_replica(recipe, launch.local_ranks, lighthouse_options_.bind);
    for (int i = 0; i < replicas; ++i) {
      launch.first_gpu = i * launch.own_ranks;
      Replica& replica = replicas_.emplace_back(shared, launch);
      replica.recipe.fault_tolerance.replica = run::RunFolder::replica_name(i);
      replica.recipe.output = planning::output_folder(recipe) / replica.name();
      start(replica);
    }
    const Replica& last = replicas_.back();
    if (last.process) log::info("to watch {} die and come back: kill -9 {}", last.name(), last.process->id());
  }

  fs::path run() {
    bool stopping = false;
    while (std::ranges::any_of(replicas_, [&](const Replica& one) { return !one.is_over; })) {
      std::this_thread::sleep_for(kPollInterval);
      if (lighthouse_ && lighthouse_->show_and_poll() != Ending::kNotYet && !launch::stop_requested()) {
        log::info("{}; starting it again", lighthouse_->failure());
        start_lighthouse();
      }
      if (launch::stop_requested() && !std::exchange(stopping, true)) {
        for (const Replica& replica : replicas_) replica.send({SIGTERM, SIGCONT});
      }
      for (Replica& replica : replicas_) look_after(replica);
    }
    if (result_ && !replicas_.front().recipe.eval.best.empty())
      return run::furthest_local_replica(result_->parent_path().parent_path()) / result_->filename();
    if (result_) return *result_;
    if (stopping) throw launch::Interrupted("stopped by a signal; {}", how_to_continue());
    throw RunError("no replica finished; the last failure was: {}", last_failure_);
  }

 private:
  struct Replica {
    const std::string& name() const { return recipe.fault_tolerance.replica; }

    void send(std::initializer_list<int> signals) const {
      for (const int signal : signals) {
        if (process) process->send(signal);
      }
    }

    // A run that had finished, and was then given more steps, has left before.
    int times_left() const {
      const fs::path file = planning::output_folder(recipe) / run::RunFolder::kEventsFile;
      const std::string events = fs::exists(file) ? read_file(file) : "";
      int count = 0;
      for (size_t at = 0; (at = events.find(R"("event":"leave")", at)) != std::string::npos; ++at) ++count;
      return count;
    }

    recipe::Recipe recipe;
    launch::Launch launch;
    std::unique_ptr<launch::LabelledProcess> process;  // Null while it waits to be restarted.
    launch::FreezeWatch watch;
    OutputTrail trail;
    Clock::time_point restart_at;
    int restarts = 0;
    int ranks_before = 0;  // What it had before its last restart, or 0.
    int times_left_before = 0;
    bool is_over = false;
    bool is_finishing = false;
  };

  // From the newest checkpoint of any replica, since the others heal from that one.
  std::string how_to_continue() const {
    if (replicas_.front().recipe.checkpoint.every == 0) return "checkpoint.every is 0, so no checkpoint was saved";
    int64_t newest = 0;
    std::string start = "its start";
    for (const Replica& replica : replicas_) {
      const checkpoint::Directory saved = run::RunFolder::checkpoints_of(planning::output_folder(replica.recipe));
      const std::vector<int64_t> steps = saved.steps();
      if (steps.empty() || steps.back() <= newest) continue;
      newest = steps.back();
      start = saved.folder_of(newest);
    }
    return "the same command continues the run from " + start;
  }

  void start_lighthouse() {
    const auto port = share_with_children<std::atomic<int>>(1);
    lighthouse_ = std::make_unique<launch::LabelledProcess>("lighthouse", [&] {
      quorum::serve_until_signalled(lighthouse_options_, [&](const comm::Address& address) { port[0] = address.port; });
    });
    for (; port[0] == 0; std::this_thread::sleep_for(kPollInterval)) {
      if (lighthouse_->show_and_poll() != Ending::kNotYet) lighthouse_->report();
    }
    lighthouse_->show_and_poll();
    lighthouse_options_.bind.port = port[0];
    lighthouse_options_.rules.start_replicas = 1;
  }

  void start(Replica& replica) const {
    // One that cannot be started again had better be left to wake.
    replica.launch.longest_silence.reset();
    if (replica.restarts < max_restarts_)
      replica.launch.longest_silence = std::chrono::milliseconds(replica.recipe.fault_tolerance.replica_timeout_ms());
    replica.watch = {};
    replica.recipe = replica.trail.follow(replica.recipe);
    replica.times_left_before = replica.times_left();
    replica.process = std::make_unique<launch::LabelledProcess>(replica.name(), [&] {
      // A signal to one replica stops that one alone.
      launch::catch_stop_signals();
      replica.watch.keep_ticking();
      replica.trail.use();
      train_for(reporter_, replica.recipe, replica.launch);
    });
    log::info("{} is process {}", replica.name(), replica.process->id());
  }

  void look_after(Replica& replica) {
    if (replica.is_over) return;
    if (!replica.process) {
      replica.is_over = result_ || launch::stop_requested();
      if (!replica.is_over && Clock::now() >= replica.restart_at) start(replica);
      return;
    }
    const Ending ending = replica.process->show_and_poll();
    if (ending != Ending::kNotYet) replica.recipe = replica.trail.follow(replica.recipe);
    if (ending == Ending::kNotYet) {
      const std::optional<std::chrono::milliseconds>& limit = replica.launch.longest_silence;
      if (!limit || replica.watch.silence_after(kPollInterval) <= *limit) return end_if_left_behind(replica);
      const std::string failure =
          fmt::format("{} was frozen for {:g}s (fault_tolerance.timeout)", replica.name(), quorum::seconds_in(*limit));
      return end_failed(replica, failure, Ending::kSignal);
    }
    // At the start it is a mistake in the recipe, which all of them share.
    if (ending == Ending::kBadInput && replica.restarts == 0) replica.process->report();
    if (ending == Ending::kBadInput && replica.launch.ranks < replica.ranks_before)
      return go_back_to_more_ranks(replica);
    if (ending != Ending::kSuccess) return end_failed(replica, replica.process->failure(), ending);
    replica.is_over = true;
    if (!result_) finished_at_ = Clock::now();
    result_ = result_.value_or(result_folder(replica.recipe));
  }

  void end_failed(Replica& replica, const std::string& failure, Ending ending) {
    last_failure_ = failure;
    const bool was_lost = ending == Ending::kSignal || ending == Ending::kChildLost;
    replica.is_over = !was_lost || replica.restarts++ == max_restarts_ || result_ || launch::stop_requested();
    replica.ranks_before = replica.launch.ranks;
    if (ending == Ending::kChildLost)
      replica.launch.shrink(static_cast<int>(replica.recipe.parallel.replicas.value_or(1)));
    const std::string fewer =
        replica.launch.ranks < replica.ranks_before ? ", on " + counted(replica.launch.ranks, "rank") : "";
    log::info("{}{}", last_failure_, replica.is_over ? "" : "; starting it again in a moment" + fewer);
    replica.recipe = for_restart(replica.recipe);
    replica.launch.restart_cause = last_failure_;
    replica.process.reset();
    replica.restart_at = Clock::now() + kRestartDelay;
  }

  static void go_back_to_more_ranks(Replica& replica) {
    log::warn("{}; so it stays on {}", replica.process->failure(), counted(replica.ranks_before, "rank"));
    replica.launch.stay_on(replica.ranks_before);
    replica.process.reset();
  }

  // With nobody left to heal from, it would do the rest of the work again.
  void end_if_left_behind(Replica& replica) const {
    if (!result_ || replica.is_finishing || Clock::now() < finished_at_ + kLastQuorumDelay) return;
    replica.is_finishing = replica.times_left() > replica.times_left_before;
    if (replica.is_finishing) return;
    log::info("the job finished without {}", replica.name());
    replica.process.reset();
    replica.is_over = true;
  }

  int max_restarts_;
  const report::Reporter& reporter_;
  quorum::LighthouseOptions lighthouse_options_;
  std::unique_ptr<launch::LabelledProcess> lighthouse_;
  std::list<Replica> replicas_;
  std::optional<fs::path> result_;
  Clock::time_point finished_at_;
  std::string last_failure_;
};

}  // namespace

recipe::Recipe as_local_replica(recipe::Recipe recipe, int ranks_of_all, const comm::Address& lighthouse) {
  recipe.fault_tolerance.lighthouse = lighthouse.url();
  if (recipe.parallel.memory_limit) return recipe;
  // One that restarts would otherwise take its share of what the others have left.
  recipe.parallel.memory_limit = launch::resolve_device(recipe.device) == recipe::Device::kCuda
                                     ? planning::usual_gpu_memory_limit(ranks_of_all, /*may_share=*/true)
                                     : planning::usual_memory_limit(ranks_of_all);
  return recipe;
}

fs::path train_with_local_replicas(const recipe::Recipe& recipe, const launch::LaunchFlags& flags) {
  const launch::Launch launch = launch::Launch::detect(flags);
  check_flags(recipe, flags, launch);
  // The replicas cannot share one port.
  unsetenv("TORCHFT_MANAGER_PORT");
  // They need nothing but loopback.
  unsetenv("GLOO_SOCKET_IFNAME");
  ensure_secret();
  report::Reporter reporter(recipe.report, /*has_local_replicas=*/true);
  torch_library::load();  // Once, and not at each start of a replica.
  launch::catch_stop_signals();
  const int max_restarts = flags.max_restarts.value_or(kUsualRestarts);
  return reporter.report(
      [&] { return LocalJob(recipe, launch, flags.local_replicas.value_or(1), max_restarts, reporter).run(); });
}

}  // namespace shardtune::training
