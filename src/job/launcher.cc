#include "job/launcher.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>
#include <chrono>
#include <csignal>
#include <cstring>
#include <optional>
#include <thread>

#include "base/environment.h"
#include "base/log.h"
#include "base/shared_memory.h"
#include "comm/direct_copies.h"
#include "comm/gloo_group.h"
#include "job/stop_request.h"
#include "ops/cpu.h"
#include "ops/kernels.h"

namespace shardtune::job {
namespace {

constexpr auto kPollInterval = std::chrono::milliseconds(10);
// How long a lost connection waits for the failure that caused it to show.
constexpr auto kCauseTimeout = std::chrono::seconds(2);

enum ExitStatus : uint8_t { kSuccess, kFailure, kBadInput, kPeerLost, kStopped };

// A rank's last words, which the launcher reads once the rank has ended.
using Message = std::array<char, 4096>;

[[noreturn]] void exit_rank(ExitStatus status, const char* text, Message& message) {
  std::strncpy(message.data(), text, message.size() - 1);
  // The exit handlers and buffers are the launcher's.
  _exit(status);
}

[[noreturn]] void be_rank(const Launch& launch, int rank, pid_t launcher, Message& message,
                          const std::function<void(comm::Group&)>& work) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != launcher) _exit(kFailure);
  log::set_quiet(rank != 0);
  // Outlives the handlers, so that no peer sees this rank go before its message is written.
  std::unique_ptr<comm::Group> group;
  try {
    group = comm::connect_gloo(launch.rendezvous, rank, launch.ranks);
    work(*group);
    exit_rank(kSuccess, "", message);
  } catch (const Stopped& error) {
    exit_rank(kStopped, error.what(), message);
  } catch (const comm::PeerLost& error) {
    exit_rank(kPeerLost, error.what(), message);
  } catch (const InputError& error) {
    exit_rank(kBadInput, error.what(), message);
  } catch (const std::exception& error) {
    exit_rank(kFailure, error.what(), message);
  }
}

struct Failure {
  int rank;
  int wait_status;

  bool is(ExitStatus status) const { return WIFEXITED(wait_status) && WEXITSTATUS(wait_status) == status; }
};

// The ranks' processes, of which none outlives this.
class Ranks {
 public:
  Ranks() = default;
  Ranks(const Ranks&) = delete;
  Ranks& operator=(const Ranks&) = delete;
  ~Ranks() {
    for (const auto& [rank, process] : running_) kill(process, SIGKILL);
    for (const auto& [rank, process] : running_) waitpid(process, nullptr, 0);
  }

  void add(int rank, pid_t process) { running_.emplace_back(rank, process); }

  // Returns when all have succeeded, or with the first failure that is not merely the loss of a peer.
  std::optional<Failure> wait(const std::function<void()>& meanwhile) {
    std::optional<Failure> first;
    auto deadline = std::chrono::steady_clock::time_point::max();
    while (!running_.empty() && std::chrono::steady_clock::now() < deadline) {
      meanwhile();
      const std::optional<Failure> ended = reap_one();
      if (!ended) std::this_thread::sleep_for(kPollInterval);
      if (!ended || ended->is(kSuccess)) continue;
      if (!ended->is(kPeerLost)) return ended;
      if (!first) deadline = std::chrono::steady_clock::now() + kCauseTimeout;
      if (!first) first = ended;
    }
    return first;
  }

 private:
  std::optional<Failure> reap_one() {
    for (auto entry = running_.begin(); entry != running_.end(); ++entry) {
      Failure ended{entry->first, 0};
      if (waitpid(entry->second, &ended.wait_status, WNOHANG) <= 0) continue;
      running_.erase(entry);
      return ended;
    }
    return std::nullopt;
  }

  std::vector<std::pair<int, pid_t>> running_;
};

[[noreturn]] void report(const Failure& failure, const Message& message) {
  // Rank 0 may have died with its progress bar on the screen.
  log::status("");
  if (WIFSIGNALED(failure.wait_status)) {
    const int signal = WTERMSIG(failure.wait_status);
    throw RunError("rank {} was ended by signal {} ({}){}", failure.rank, signal, strsignal(signal),
                   signal == SIGKILL ? "; if the system ran out of memory, lower parallel.memory_limit" : "");
  }
  if (failure.is(kStopped)) throw Stopped("{}", message.data());
  if (failure.is(kBadInput)) throw InputError("{}", message.data());
  throw RunError("rank {}: {}", failure.rank, message.front() == '\0' ? "ended without a message" : message.data());
}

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
  if (given.ranks == 1) {
    comm::Alone group;
    work_on_share(group);
    return;
  }
  Launch launch = given;
  comm::Rendezvous& rendezvous = launch.rendezvous;
  if (rendezvous.single_host && !rendezvous.served_by_launcher && launch.first_rank == 0)
    rendezvous.listen_on_loopback();
  if (!launch.starts_all() && launch.first_rank == 0)
    log::info("waiting for all {} ranks at {}:{}", launch.ranks, rendezvous.host, rendezvous.port);
  // A name that cannot be found is a mistake, which c10d would wait ten minutes over.
  if (!rendezvous.single_host) comm::route_to(rendezvous.host);
  if (launch.own_ranks == 1) {
    work_on_share(*comm::connect_gloo(rendezvous, launch.first_rank, launch.ranks));
    return;
  }

  // If whoever started us ignores this signal, the ranks' statuses would be thrown away.
  std::signal(SIGCHLD, SIG_DFL);
  const std::shared_ptr<Message[]> messages = share_with_children<Message>(launch.own_ranks);
  const std::shared_ptr<std::atomic<bool>[]> met = share_with_children<std::atomic<bool>>(1);
  const auto work_once_met = [&](comm::Group& group) {
    met[0] = true;
    work_on_share(*comm::with_direct_copies(group, launch.first_rank, launch.own_ranks));
  };
  // Ranks that wait for another host cannot heed a signal, and have nothing to save.
  const auto stop_waiting_if_asked = [&] {
    if (!launch.starts_all() && !met[0] && stop_requested())
      throw Stopped("stopped by a signal while waiting for the other hosts");
  };
  const pid_t launcher = getpid();
  Ranks processes;
  for (int i = 0; i < launch.own_ranks; ++i) {
    const int rank = launch.first_rank + i;
    const pid_t process = fork();
    if (process < 0) throw RunError("cannot start rank {}: {}; lower --nproc", rank, std::strerror(errno));
    if (process == 0) be_rank(launch, rank, launcher, messages[i], work_once_met);
    processes.add(rank, process);
  }
  if (rendezvous.listener >= 0) close(rendezvous.listener);
  if (const std::optional<Failure> failure = processes.wait(stop_waiting_if_asked))
    report(*failure, messages[failure->rank - launch.first_rank]);
}

}  // namespace shardtune::job
