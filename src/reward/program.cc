#include "reward/program.h"

#include <absl/strings/numbers.h>
#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <thread>

#include "data/text_tools.h"

namespace shardtune::reward {
namespace {

using std::chrono::milliseconds;

constexpr milliseconds kTimeToEnd(1000);
constexpr size_t kLongestLine = 64 << 20;
constexpr const char* kGuardScript = "trap '' HUP INT TERM; read line; sleep 1; kill -s KILL 0";

// Python holds back what it prints to a pipe, and would seem to hang.
std::vector<std::string> program_environment() {
  std::vector<std::string> variables = {"PYTHONUNBUFFERED=1"};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    if (!std::string_view(*entry).starts_with("PYTHONUNBUFFERED=")) variables.emplace_back(*entry);
  }
  return variables;
}

// With `input` as its descriptor 0, and `output` as its 1, or else no output at all. `group` 0 makes a new one.
// Returns an errno.
int spawn(pid_t& id, const std::vector<std::string>& argv, int input, std::optional<int> output, pid_t group) {
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, input, STDIN_FILENO);
  if (output) {
    posix_spawn_file_actions_adddup2(&actions, *output, STDOUT_FILENO);
  } else {
    for (const int stream : {STDOUT_FILENO, STDERR_FILENO})
      posix_spawn_file_actions_addopen(&actions, stream, "/dev/null", O_WRONLY, 0);
  }
  // Libraries and launchers leave descriptors that are not closed on exec.
  for (const fs::directory_entry& entry : fs::directory_iterator("/proc/self/fd")) {
    if (int open = 0; absl::SimpleAtoi(entry.path().filename().string(), &open) && open > STDERR_FILENO)
      posix_spawn_file_actions_addclose(&actions, open);
  }

  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t signals;
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGPIPE, SIGCHLD}) sigaddset(&signals, signal);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  posix_spawnattr_setpgroup(&attributes, group);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

  const std::vector<std::string> environment = program_environment();
  const int error = posix_spawnp(&id, argv[0].c_str(), &actions, &attributes, as_c_strings(argv).data(),
                                 as_c_strings(environment).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  return error;
}

void wait_for_end(pid_t id) {
  while (waitpid(id, nullptr, 0) < 0 && errno == EINTR) {
  }
}

// For this thread, so that a write to a program that has ended only fails.
void block_sigpipe() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

Program::Trouble unasked(std::string_view printed) {
  return {Program::Trouble::Kind::kTalkative,
          fmt::format("printed more than was asked for: {}", data::excerpt(printed))};
}

}  // namespace

Program::Program(const std::vector<std::string>& argv, std::string_view fix) {
  std::signal(SIGCHLD, SIG_DFL);  // Or its exit status would be lost.
  if (const int error = spawn(guard_, {"/bin/sh", "-c", kGuardScript}, lifeline_.reading_end(), std::nullopt, 0))
    throw RunError("cannot start a process: {}; raise `ulimit -u`", std::strerror(error));
  if (const int error = spawn(id_, argv, input_.reading_end(), output_.writing_end(), guard_)) {
    kill_group();
    throw InputError("cannot run {}: {}; {}", argv[0], std::strerror(error), fix);
  }
  lifeline_.close_reading_end();
  input_.close_reading_end();
  output_.close_writing_end();
  fcntl(input_.writing_end(), F_SETFL, O_NONBLOCK);
}

Program::~Program() {
  input_.close_writing_end();
  const bool has_ended = ends_within(kTimeToEnd);
  if (!has_ended) kill(id_, SIGKILL);  // It may have left the group.
  kill_group();
  if (!has_ended) wait_for_end(id_);
}

void Program::kill_group() const {
  kill(-guard_, SIGKILL);
  wait_for_end(guard_);
}

bool Program::ends_within(milliseconds time) {
  constexpr milliseconds kPause(5);
  for (milliseconds waited(0); !exit_; waited += kPause) {
    if (int status = 0; waitpid(id_, &status, WNOHANG) != 0) {
      exit_ = WIFSIGNALED(status) ? ProcessExit{.signal = WTERMSIG(status)} : ProcessExit{WEXITSTATUS(status)};
    } else if (waited >= time) {
      return false;
    } else {
      std::this_thread::sleep_for(kPause);
    }
  }
  return true;
}

void Program::report_end() {
  ends_within(kTimeToEnd);
  if (!exit_) throw Trouble(Trouble::Kind::kEnded, "closed its output");
  if (exit_->signal == 0) throw Trouble(Trouble::Kind::kEnded, fmt::format("exited with the status {}", exit_->status));
  throw Trouble(Trouble::Kind::kEnded,
                fmt::format("was ended by signal {} ({})", exit_->signal, strsignal(exit_->signal)));
}

void Program::exchange(std::string_view lines, Patience& patience, const std::function<void(std::string_view)>& take) {
  block_sigpipe();
  // One line too many would give every later completion its neighbour's reward.
  std::string received = output_.read_available();
  if (!received.empty()) throw unasked(received);
  for (int64_t due = std::ranges::count(lines, '\n'); due > 0 || !lines.empty();) {
    std::array<pollfd, 2> wanted = {{{.fd = output_.reading_end(), .events = POLLIN},
                                     {.fd = lines.empty() ? -1 : input_.writing_end(), .events = POLLOUT}}};
    // A child of the program may keep the pipes open after it.
    const bool had_ended = ends_within({});
    if (poll(wanted.data(), wanted.size(), 100) == 0 && had_ended) report_end();
    if (wanted[1].revents != 0) {
      const ssize_t count = write(input_.writing_end(), lines.data(), lines.size());
      if (count > 0) lines.remove_prefix(count);
      if (count < 0 && errno == EPIPE) lines = {};
    }
    if (wanted[0].revents != 0) {
      const std::string more = output_.read_available();
      if (more.empty()) report_end();
      received += more;
      for (size_t end = 0; due > 0 && (end = received.find('\n')) != std::string::npos; --due) {
        take(std::string_view(received).substr(0, end));
        received.erase(0, end + 1);
        patience.renew();
      }
      if (received.size() > (due == 0 ? 0 : kLongestLine)) throw unasked(received);
    }
    if (!patience.lasts())
      throw Trouble(Trouble::Kind::kSilent, fmt::format("gave no answer in {}s", patience.seconds()));
  }
}

}  // namespace shardtune::reward
