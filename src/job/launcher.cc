#include "job/launcher.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <chrono>
#include <csignal>
#include <cstring>
#include <optional>
#include <thread>

#include "base/environment.h"
#include "base/log.h"
#include "base/shared_memory.h"
#include "comm/gloo_group.h"
#include "ops/cpu.h"
#include "ops/kernels.h"

namespace shardtune::job {
namespace {

constexpr auto kPollInterval = std::chrono::milliseconds(10);
// How long a lost connection waits for the failure that caused it to show.
constexpr auto kCauseTimeout = std::chrono::seconds(2);

enum ExitStatus : uint8_t { kSuccess, kFailure, kBadInput, kPeerLost };

// A rank's last words, which the launcher reads once the rank has ended.
using Message = std::array<char, 4096>;

[[noreturn]] void exit_rank(ExitStatus status, const char* text, Message& message) {
  std::strncpy(message.data(), text, message.size() - 1);
  // The exit handlers and buffers are the launcher's.
  _exit(status);
}

[[noreturn]] void be_rank(const comm::Rendezvous& rendezvous, int rank, int ranks, pid_t launcher, Message& message,
                          const std::function<void(comm::Group&)>& work) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != launcher) _exit(kFailure);
  log::set_quiet(rank != 0);
  // Outlives the handlers, so that no peer sees this rank go before its message is written.
  std::unique_ptr<comm::Group> group;
  try {
    group = comm::connect_gloo(rendezvous, rank, ranks);
    work(*group);
    group->barrier();
    exit_rank(kSuccess, "", message);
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
  std::optional<Failure> wait() {
    std::optional<Failure> first;
    auto deadline = std::chrono::steady_clock::time_point::max();
    while (!running_.empty() && std::chrono::steady_clock::now() < deadline) {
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
    throw RunError(
        "rank {} was ended by signal {} ({}){}", failure.rank, signal, strsignal(signal),
        signal == SIGKILL ? "; if the system ran out of memory, lower train.micro_batch_tokens or use LoRA" : "");
  }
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

void run_ranks(int ranks, const std::function<void(comm::Group&)>& work) {
  const auto work_on_share = [&](comm::Group& group) {
    ops::set_threads(threads_per_rank(ranks));
    work(group);
  };
  if (ranks == 1) {
    comm::Alone group;
    work_on_share(group);
    return;
  }

  // If whoever started us ignores this signal, the ranks' statuses would be thrown away.
  std::signal(SIGCHLD, SIG_DFL);
  const std::shared_ptr<Message[]> messages = share_with_children<Message>(ranks);
  const comm::Rendezvous rendezvous = comm::Rendezvous::on_loopback();
  const pid_t launcher = getpid();
  Ranks processes;
  for (int rank = 0; rank < ranks; ++rank) {
    const pid_t process = fork();
    if (process < 0) throw RunError("cannot start rank {}: {}; lower --nproc", rank, std::strerror(errno));
    if (process == 0) be_rank(rendezvous, rank, ranks, launcher, messages[rank], work_on_share);
    processes.add(rank, process);
  }
  close(rendezvous.listener);
  if (const std::optional<Failure> failure = processes.wait()) report(*failure, messages[failure->rank]);
}

}  // namespace shardtune::job
