#include "base/process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <utility>

#include "base/error.h"
#include "base/shared_memory.h"

namespace shardtune {
namespace {

// Returns the child's id, or -1 with errno. `child` returns its exit status, and must not throw into the parent's code.
template <typename Child>
pid_t fork_and_run(const Child& child) noexcept {
  const pid_t id = fork();
  if (id == 0) _exit(child());
  return id;
}

ProcessExit exit_of(int wait_status) {
  if (WIFSIGNALED(wait_status)) return {.signal = WTERMSIG(wait_status)};
  return {.status = WEXITSTATUS(wait_status)};
}

ProcessExit reap(pid_t id) {
  int wait_status = 0;
  while (waitpid(id, &wait_status, 0) < 0 && errno == EINTR) {
  }
  return exit_of(wait_status);
}

// The process in between ends at once, which leaves the other to init. Both callbacks return an exit status.
template <typename Work, typename Refused>
void detach(std::span<int> descriptors, const Work& work, const Refused& if_refused) {
  const pid_t in_between = fork_and_run([&] {
    for (const int signal : {SIGINT, SIGTERM, SIGPIPE}) std::signal(signal, SIG_DFL);
    keep_only_descriptors(descriptors);
    setsid();
    return fork_and_run(work) < 0 ? if_refused() : 0;
  });
  if (in_between < 0) throw RunError("cannot start a process: {}; raise `ulimit -u`", std::strerror(errno));
  reap(in_between);
}

}  // namespace

ForkedProcess::ForkedProcess(const Options& options, const std::function<void(const ForkedProcess&)>& work)
    : name_(options.name), last_words_(share_with_children<LastWords>(1)) {
  id_ = fork_and_run([&, parent = getpid()] {
    prctl(PR_SET_PDEATHSIG, options.signal_if_orphaned);
    const bool is_orphaned_already = getppid() != parent;
    if (is_orphaned_already) return 1;
    try {
      work(*this);
      return 0;
    } catch (const std::exception& error) {
      exit(1, error.what());
    } catch (...) {
      exit(1, "an unknown exception");
    }
  });
  if (id_ < 0) throw RunError("cannot start {}: {}; {}", name_, std::strerror(errno), options.fix_if_refused);
}

ForkedProcess::~ForkedProcess() {
  send(SIGKILL);
  wait();
}

void ForkedProcess::exit(int status, std::string_view last_words) const {
  last_words.copy(last_words_[0].data(), last_words_[0].size() - 1);
  _exit(status);
}

std::optional<ProcessExit> ForkedProcess::poll() {
  if (int wait_status = 0; !exit_ && waitpid(id_, &wait_status, WNOHANG) > 0) exit_ = exit_of(wait_status);
  return exit_;
}

ProcessExit ForkedProcess::wait() {
  if (!exit_) exit_ = reap(id_);
  return *exit_;
}

void ForkedProcess::send(int signal) const {
  if (!exit_) kill(id_, signal);
}

std::string ForkedProcess::describe_failure() const {
  if (exit_ && exit_->signal != 0)
    return fmt::format("{} was ended by signal {} ({})", name_, exit_->signal, strsignal(exit_->signal));
  const std::string words = last_words();
  return fmt::format("{}: {}", name_, words.empty() ? "ended without a message" : words);
}

Pipe::Pipe() {
  if (pipe2(ends_.data(), O_CLOEXEC) != 0) throw RunError("cannot make a pipe: {}", std::strerror(errno));
}

Pipe::~Pipe() {
  close_reading_end();
  close_writing_end();
}

void Pipe::close_reading_end() {
  if (ends_[0] >= 0) close(std::exchange(ends_[0], -1));
}

void Pipe::close_writing_end() {
  if (ends_[1] >= 0) close(std::exchange(ends_[1], -1));
}

bool Pipe::write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = ::write(ends_[1], bytes.data(), bytes.size());
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) bytes.remove_prefix(count);
  }
  return true;
}

bool Pipe::is_readable_within(std::chrono::milliseconds time) const {
  pollfd request{.fd = ends_[0], .events = POLLIN};
  return ::poll(&request, 1, static_cast<int>(time.count())) > 0;
}

bool Pipe::read_exactly(std::span<char> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = read(ends_[0], bytes.data(), bytes.size());
    if (count == 0 || (count < 0 && errno != EINTR)) return false;
    if (count > 0) bytes = bytes.subspan(count);
  }
  return true;
}

std::string Pipe::read_available() const {
  constexpr size_t kCapacity = 64 << 10;
  if (!is_readable_within({})) return "";
  std::string bytes(kCapacity, '\0');
  bytes.resize(std::max<ssize_t>(read(ends_[0], bytes.data(), bytes.size()), 0));
  return bytes;
}

void start_detached(const std::string& program, const std::vector<std::string>& argv,
                    const std::vector<std::string>& environment, std::vector<int> descriptors,
                    std::string_view failure) {
  const std::vector<char*> c_argv = as_c_strings(argv);
  const std::vector<char*> c_environment = as_c_strings(environment);
  const auto report_failure = [&] {
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, failure.data(), failure.size());
    return 1;
  };
  const auto run = [&] {
    execve(program.c_str(), c_argv.data(), c_environment.data());
    return report_failure();
  };
  detach(descriptors, run, report_failure);
}

void fork_detached(std::vector<int> descriptors, const std::function<void()>& work) {
  const auto run = [&] {
    try {
      work();
      return 0;
    } catch (const std::exception&) {
      return 1;
    }
  };
  detach(descriptors, run, [] { return 1; });
}

void keep_only_descriptors(std::span<int> descriptors) {
  constexpr long kCloseRange = 436;  // Newer than the oldest glibc.
  const int count = static_cast<int>(descriptors.size());
  for (int& descriptor : descriptors) descriptor = fcntl(descriptor, F_DUPFD, count);
  for (int i = 0; i < count; ++i) dup2(descriptors[i], i);
  if (syscall(kCloseRange, count, ~0U, 0) == 0) return;
  for (long i = std::min(sysconf(_SC_OPEN_MAX), 1L << 16); i >= count; --i) close(static_cast<int>(i));
}

std::vector<char*> as_c_strings(const std::vector<std::string>& words) {
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(),
                         [](const std::string& word) { return const_cast<char*>(word.c_str()); });
  return pointers;
}

}  // namespace shardtune
