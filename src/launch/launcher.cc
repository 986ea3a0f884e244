#include "launch/launcher.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <list>
#include <thread>

#include "base/environment.h"
#include "base/log.h"
#include "base/shared_memory.h"
#include "base/torch_library.h"
#include "comm/direct_copies.h"
#include "comm/hand_over.h"
#include "comm/world.h"
#include "launch/child.h"
#include "launch/freeze_watch.h"
#include "launch/rank_meeting.h"
#include "launch/regroup.h"
#include "launch/roll_call.h"
#include "ops/cpu.h"
#include "ops/kernels.h"

namespace shardtune::launch {
namespace {

constexpr auto kPollInterval = std::chrono::milliseconds(10);
// How long a lost connection waits for the failure that caused it to show.
constexpr auto kCauseTimeout = std::chrono::seconds(2);
// For a verdict on a frozen rank to reach the other hosts, before the launcher kills the ranks that carry it.
constexpr auto kVerdictTime = std::chrono::seconds(3);

using Ending = Child::Ending;

bool is_echo(Ending ending) { return ending == Ending::kPeerLost || ending == Ending::kPeerFailed; }

// Runs `work` on a rank that has met the others, and sees to it that all learn why one ends early.
void work_in_world(const Launch& launch, comm::World& world, const std::function<void(comm::Group&)>& work) {
  try {
    if (launch.own_ranks == 1) return work(*world.group);
    work(*comm::with_direct_copies(*world.group, launch.first_rank, launch.own_ranks));
  } catch (const Stopped&) {
    throw;
  } catch (const comm::PeerLost& error) {
    world.heartbeat->throw_any_verdict();
    world.heartbeat->report_loss(error.what());
    throw;
  } catch (const std::exception& error) {
    world.heartbeat->report_failure(error.what());
    throw;
  }
}

// The ranks' processes, of which none outlives this.
class Ranks {
 public:
  Ranks(const Launch& launch, const RankRequests& requests) : launch_(launch), requests_(requests) {}
  Ranks(const Ranks&) = delete;
  Ranks& operator=(const Ranks&) = delete;
  ~Ranks() {
    for (const Rank& rank : processes_) rank.process.send(SIGKILL);
  }

  void start(const std::function<void(int rank)>& work) {
    for (int i = 0; i < launch_.own_ranks; ++i)
      processes_.emplace_back(launch_.first_rank + i, launch_.longest_silence.has_value(), work);
  }

  // Returns when all have succeeded. Throws the first failure that is not merely the echo of a peer's.
  void wait(const std::function<void()>& meanwhile) {
    try {
      wait_for_failure(meanwhile);
    } catch (const LossElsewhere& loss) {
      // Its peers may name a frozen rank before this launcher does.
      const bool is_own = std::ranges::any_of(processes_, [&](const Rank& rank) { return seems_frozen(rank); });
      let_hand_over(meanwhile);
      if (is_own) throw ProcessLost("{}", loss.what());
      throw;
    } catch (const ProcessLost&) {
      let_hand_over(meanwhile);
      throw;
    }
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct Rank {
    Rank(int rank, bool ticks, const std::function<void(int rank)>& work)
        : number(rank), process(fmt::format("rank {}", rank), [&] {
            log::set_quiet(rank != 0);
            if (ticks) watch.keep_ticking();
            work(rank);
          }) {}

    int number;
    FreezeWatch watch;
    Child process;
    Ending ending = Ending::kNotYet;
    comm::Duration silence{};
  };

  // Returns whether any rank is still running.
  bool poll_all(const std::function<void()>& meanwhile) {
    meanwhile();
    std::this_thread::sleep_for(kPollInterval);
    const comm::Duration before = std::exchange(polled_at_, clock_.read());
    for (Rank& rank : processes_) {
      rank.ending = rank.process.poll();
      const bool is_watched = rank.ending == Ending::kNotYet && launch_.longest_silence;
      rank.silence = is_watched ? rank.watch.silence_after(polled_at_ - before) : comm::Duration();
    }
    return std::ranges::count(processes_, Ending::kNotYet, &Rank::ending) > 0;
  }

  void wait_for_failure(const std::function<void()>& meanwhile) {
    const Child* echo = nullptr;
    auto deadline = Clock::time_point::max();
    for (bool running = true; running && Clock::now() < deadline;) {
      running = poll_all(meanwhile);
      for (const Rank& rank : processes_) {
        check_awake(rank);
        if (rank.ending == Ending::kNotYet || rank.ending == Ending::kSuccess) continue;
        if (!is_echo(rank.ending)) rank.process.report();
        if (echo == nullptr) deadline = Clock::now() + kCauseTimeout;
        if (echo == nullptr || rank.ending == Ending::kPeerFailed) echo = &rank.process;
      }
    }
    if (echo != nullptr) echo->report();
  }

  // Those that wait for a frozen rank learn of the loss when it is killed.
  void let_hand_over(const std::function<void()>& meanwhile) {
    if (!requests_.need_time_to_hand_over()) return;
    const auto deadline = Clock::now() + comm::HandOver::kLongest;
    do {
      for (const Rank& rank : processes_) {
        if (seems_frozen(rank)) rank.process.send(SIGKILL);
      }
    } while (poll_all(meanwhile) && Clock::now() < deadline);
  }

  bool seems_frozen(const Rank& rank) const { return rank.silence > launch_.longest_silence.value_or(rank.silence); }

  void check_awake(const Rank& rank) const {
    if (!launch_.longest_silence) return;
    if (rank.silence <= *launch_.longest_silence + (launch_.starts_all() ? comm::Duration() : kVerdictTime)) return;
    log::status("");
    throw ProcessLost("rank {} was frozen for {:g}s (fault_tolerance.timeout)", rank.number,
                      std::chrono::duration<double>(*launch_.longest_silence).count());
  }

  const Launch& launch_;
  const RankRequests& requests_;
  std::list<Rank> processes_;
  comm::AwakeClock clock_{kPollInterval};
  comm::Duration polled_at_{};
};

}  // namespace

int threads_per_rank(int ranks) {
  const std::string setting = environment_variable("OMP_NUM_THREADS").value_or("");
  int threads = 0;
  std::from_chars(setting.data(), setting.data() + setting.size(), threads);
  return threads > 0 ? threads : std::max(ops::usable_cores() / ranks, 1);
}

void leave_together(comm::Group& group) {
  try {
    group.barrier();
  } catch (const comm::PeerLost&) {
    // A rank that has left already had seen all the others get here.
    return;
  }
}

void run_ranks(const Launch& given, const std::function<void(comm::Group&)>& work) {
  const auto work_on_share = [&](comm::Group& group) {
    ops::set_threads(threads_per_rank(given.local_ranks));
    try {
      work(group);
    } catch (const Stopped&) {
      leave_together(group);
      throw;
    }
    // No rank reports success unless rank 0, which writes the result, has got this far.
    group.broadcast("done");
    leave_together(group);
  };
  Launch launch = given;
  comm::Rendezvous& rendezvous = launch.rendezvous;
  const comm::MeetingOptions meeting = meeting_options(launch);
  if (launch.ranks > 1) torch_library::load();  // Once, for all that are forked.
  // Before the fork, so that all know the port.
  if (launch.ranks > 1 && launch.starts_all()) rendezvous.listen();
  if (!launch.starts_all() && !launch.seat && launch.first_rank == 0)
    log::info("waiting for all {} ranks at {}:{}", launch.ranks, rendezvous.host, rendezvous.port);

  const std::shared_ptr<std::atomic<bool>[]> met = share_with_children<std::atomic<bool>>(1);
  // Outlives a forked rank's failure, so that no peer sees it go before its message is written.
  comm::World world;
  const auto work_as = [&](int rank) {
    if (launch.roll_call != nullptr) launch.roll_call->close_in_child();
    if (comm::Alone alone; launch.ranks == 1) return work_on_share(alone);
    // NCCL would listen on the network even so, and asks for no secret.
    if (rendezvous.single_host) setenv("NCCL_SOCKET_IFNAME", "=lo", /*overwrite=*/0);
    if (rank != 0 && rendezvous.listener >= 0) close(rendezvous.listener);
    // A launcher that has forked every rank watches them itself.
    world = comm::join_world(rendezvous, rank, launch.ranks, meeting,
                             launch.starts_all() ? std::nullopt : launch.longest_silence);
    met[0] = true;
    work_in_world(launch, world, work_on_share);
  };
  if (!launch.forks()) return work_as(launch.first_rank);

  const RankRequests requests;
  const auto meanwhile = [&] {
    const bool regroups = launch.roll_call != nullptr && launch.roll_call->tend();
    requests.set_host_waits(regroups);
    if (launch.starts_all() || launch.ranks == 1 || met[0]) return;
    // Ranks that wait for another host cannot heed anything, and have nothing to save.
    if (stop_requested()) throw Interrupted("stopped by a signal while waiting for the other hosts");
    if (regroups) throw Regroup("");
  };
  Ranks processes(launch, requests);
  processes.start(work_as);
  if (rendezvous.listener >= 0) close(rendezvous.listener);
  processes.wait(meanwhile);
}

}  // namespace shardtune::launch
