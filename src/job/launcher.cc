#include "job/launcher.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <charconv>
#include <chrono>
#include <csignal>
#include <list>
#include <thread>

#include "base/environment.h"
#include "base/log.h"
#include "base/shared_memory.h"
#include "comm/direct_copies.h"
#include "comm/gloo_group.h"
#include "job/child.h"
#include "job/freeze_watch.h"
#include "job/stop_request.h"
#include "ops/cpu.h"
#include "ops/kernels.h"

namespace shardtune::job {
namespace {

constexpr auto kPollInterval = std::chrono::milliseconds(10);
// How long a lost connection waits for the failure that caused it to show.
constexpr auto kCauseTimeout = std::chrono::seconds(2);
// How long a host that has failed for good waits to tell the others, who notice only at their next transfer.
constexpr auto kFarewellTimeout = std::chrono::minutes(1);

using Ending = Child::Ending;

std::unique_ptr<comm::Group> join(const Launch& launch, int rank) {
  if (launch.ranks == 1) return std::make_unique<comm::Alone>();
  return comm::connect_gloo(launch.rendezvous, rank, launch.ranks);
}

// Throws Stopped on every rank if any has come only to report a `final_error`.
void heed_final_errors(comm::Group& group, const std::string& final_error) {
  const std::vector<size_t> lengths = group.gather(final_error.size());
  const auto first = std::ranges::find_if(lengths, [](size_t length) { return length > 0; });
  if (first == lengths.end()) return;
  throw Stopped("no restart, as another host has an error that would come again: {}",
                group.broadcast(final_error, static_cast<int>(first - lengths.begin())));
}

// The ranks' processes, of which none outlives this.
class Ranks {
 public:
  explicit Ranks(const Launch& launch) : launch_(launch), watches_(launch.own_ranks) {}
  Ranks(const Ranks&) = delete;
  Ranks& operator=(const Ranks&) = delete;
  ~Ranks() {
    for (const Child& process : processes_) process.send(SIGKILL);
  }

  void start(const std::function<void(comm::Group&)>& work) {
    // Outlives a rank's failure, so that no peer sees it go before its message is written.
    std::unique_ptr<comm::Group> group;
    for (int i = 0; i < launch_.own_ranks; ++i) {
      const int rank = launch_.first_rank + i;
      processes_.emplace_back(fmt::format("rank {}", rank), [&] {
        log::set_quiet(rank != 0);
        if (launch_.longest_silence) watches_[i].keep_ticking();
        group = join(launch_, rank);
        work(*group);
      });
    }
  }

  // Returns when all have succeeded. Throws the first failure that is not merely the loss of a peer.
  void wait(const std::function<void()>& meanwhile) {
    const Child* echo = nullptr;
    auto deadline = std::chrono::steady_clock::time_point::max();
    for (bool running = true; running && std::chrono::steady_clock::now() < deadline;) {
      meanwhile();
      std::this_thread::sleep_for(kPollInterval);
      running = false;
      for (int i = 0; Child& process : processes_) {
        const Ending ending = process.poll();
        if (ending == Ending::kNotYet) check_awake(i);
        ++i;
        running = running || ending == Ending::kNotYet;
        if (ending == Ending::kNotYet || ending == Ending::kSuccess) continue;
        if (ending != Ending::kPeerLost) process.report();
        if (echo != nullptr) continue;
        echo = &process;
        deadline = std::chrono::steady_clock::now() + kCauseTimeout;
      }
    }
    if (echo != nullptr) echo->report();
  }

 private:
  void check_awake(int index) {
    if (!launch_.longest_silence || watches_[index].silence_after(kPollInterval) <= *launch_.longest_silence) return;
    log::status("");
    throw ProcessLost("rank {} was frozen for {:g}s (fault_tolerance.timeout)", launch_.first_rank + index,
                      std::chrono::duration<double>(*launch_.longest_silence).count());
  }

  const Launch& launch_;
  std::vector<FreezeWatch> watches_;
  std::list<Child> processes_;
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
      if (!given.starts_all()) heed_final_errors(group, given.final_error);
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
  if (launch.ranks > 1 && rendezvous.single_host && !rendezvous.served_by_launcher && launch.first_rank == 0)
    rendezvous.listen_on_loopback();
  if (!launch.starts_all() && launch.first_rank == 0 && launch.final_error.empty())
    log::info("waiting for all {} ranks at {}:{}", launch.ranks, rendezvous.host, rendezvous.port);
  // A name that cannot be found is a mistake, which c10d would wait ten minutes over.
  if (!rendezvous.single_host) comm::route_to(rendezvous.host);
  if (!launch.forks()) return work_on_share(*join(launch, launch.first_rank));

  const std::shared_ptr<std::atomic<bool>[]> met = share_with_children<std::atomic<bool>>(1);
  const auto work_once_met = [&](comm::Group& group) {
    met[0] = true;
    if (launch.own_ranks == 1) return work_on_share(group);
    auto& connected = dynamic_cast<comm::AbandonableGroup&>(group);
    work_on_share(*comm::with_direct_copies(connected, launch.first_rank, launch.own_ranks));
  };
  // Ranks that wait for another host cannot heed a signal, and have nothing to save.
  const auto stop_waiting_if_asked = [&, began = std::chrono::steady_clock::now()] {
    if (launch.starts_all() || met[0]) return;
    if (stop_requested()) throw Stopped("stopped by a signal while waiting for the other hosts");
    if (!launch.final_error.empty() && std::chrono::steady_clock::now() > began + kFarewellTimeout)
      throw RunError("they did not come");
  };
  Ranks processes(launch);
  processes.start(work_once_met);
  if (rendezvous.listener >= 0) close(rendezvous.listener);
  processes.wait(stop_waiting_if_asked);
}

}  // namespace shardtune::job
