#include "shadow/keeper_process.h"

#include <fcntl.h>
#include <sys/prctl.h>

#include <thread>

#include "comm/admission.h"
#include "shadow/channel.h"
#include "shadow/keeper.h"

namespace shardtune::shadow {
namespace {

constexpr const char* kProcessName = "shardtune-keep";
constexpr int kListener = 3;
constexpr int kSignalToEnd = SIGUSR1;
constexpr timespec kBetweenLooks{.tv_nsec = 100'000'000};
constexpr comm::Duration kBeforeNextKeeper{20};

// The listener comes after the standard three, which lead nowhere.
struct KeeperDescriptors {
  std::vector<int> numbers() const { return {null.get(), null.get(), null.get(), listener.get()}; }

  comm::Descriptor listener;
  comm::Descriptor null{open("/dev/null", O_RDWR | O_CLOEXEC)};
};

// Returns once the keeper has ended for good.
void supervise(const Process& launcher) {
  prctl(PR_SET_NAME, kProcessName);
  std::signal(SIGCHLD, SIG_DFL);
  sigset_t awaited{};
  sigemptyset(&awaited);
  for (const int signal : {SIGCHLD, kSignalToEnd}) sigaddset(&awaited, signal);
  sigprocmask(SIG_BLOCK, &awaited, nullptr);
  while (true) {
    ForkedProcess keeper({.name = "the keeper"}, [&](const ForkedProcess&) { keep_shadows(kListener, launcher); });
    while (!keeper.poll()) {
      if (sigtimedwait(&awaited, nullptr, &kBetweenLooks) == kSignalToEnd || !launcher.is_alive()) return;
    }
    if (const ProcessExit exit = keeper.wait(); exit.signal == 0 && exit.status == 0) return;
    std::this_thread::sleep_for(kBeforeNextKeeper);
  }
}

}  // namespace

KeeperProcess::~KeeperProcess() {
  if (!supervisor_) return;
  // Unlike SIGKILL, this leaves no keeper behind for a moment.
  supervisor_->send(kSignalToEnd);
  supervisor_->send(SIGCONT);
  supervisor_->wait();
}

std::string KeeperProcess::start() {
  if (supervisor_ && !supervisor_->poll()) return name_;
  const std::optional<Process> launcher = Process::of(getpid());
  if (!launcher) return "";
  name_ = fmt::format("{}-{}", kProcessName, comm::random_token());
  const KeeperDescriptors own{listen_at_name(name_)};
  std::vector<int> numbers = own.numbers();
  std::signal(SIGCHLD, SIG_DFL);
  supervisor_.emplace(ForkedProcess::Options{.name = "the keeper of the shadows"}, [&](const ForkedProcess&) {
    // These reach the whole process group, and the ranks go on until they have stopped together.
    for (const int signal : {SIGINT, SIGTERM, SIGHUP}) std::signal(signal, SIG_IGN);
    keep_only_descriptors(numbers);
    supervise(*launcher);
  });
  return name_;
}

std::string start_keeper_beside_agent(const fs::path& output) {
  const std::optional<Process> agent = elastic_agent();
  if (!agent) return "";
  std::string name = fmt::format("{}-{}-{}-{}-{:x}", kProcessName, geteuid(), agent->id, agent->start,
                                 fs::hash_value(fs::absolute(output)));
  const KeeperDescriptors own{listen_at_name(name)};
  if (own.listener.is_open()) fork_detached(own.numbers(), [&] { supervise(*agent); });
  return name;
}

}  // namespace shardtune::shadow
