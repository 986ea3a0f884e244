#include "studio/program.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <ranges>

#include "base/environment.h"
#include "base/error.h"
#include "base/spelling.h"
#include "hub/settings.h"
#include "studio/line_log.h"
#include "studio/workspace.h"

namespace shardtune::studio {
namespace {

constexpr int kMostAtOnce = 4;
constexpr int kPollMilliseconds = 100;
constexpr int64_t kMostMessageBytes = 64 << 10;
// Masking a shorter one would garble ordinary text.
constexpr size_t kShortestSecret = 8;
// With these, a studio that a job scheduler started would make each run a rank or a replica of that job.
constexpr std::array kLauncherVariables = {
    "RANK=",       "WORLD_SIZE=", "LOCAL_RANK=", "LOCAL_WORLD_SIZE=", "SLURM_PROCID=",
    "SLURM_STEP_", "OMPI_COMM_",  "TORCHFT_",    "REPLICA_GROUP_ID="};

std::vector<char*> as_c_strings(const Words& words) {
  std::vector<char*> pointers(words.size() + 1);
  std::ranges::transform(words, pointers.begin(),
                         [](const std::string& word) { return const_cast<char*>(word.c_str()); });
  return pointers;
}

// After a fork among threads, so it may not allocate.
void keep_only(std::span<int> descriptors) {
  constexpr long kCloseRange = 436;  // Newer than the oldest glibc.
  const int count = static_cast<int>(descriptors.size());
  for (int& descriptor : descriptors) descriptor = fcntl(descriptor, F_DUPFD, count);
  for (int i = 0; i < count; ++i) dup2(descriptors[i], i);
  if (syscall(kCloseRange, count, ~0U, 0) == 0) return;
  for (long i = std::min(sysconf(_SC_OPEN_MAX), 1L << 16); i >= count; --i) close(static_cast<int>(i));
}

// If `detached`, the process that is returned only starts the real one, which is then nobody's child.
pid_t spawn(const fs::path& program, Words arguments, const Words& environment, std::vector<int> descriptors,
            bool detached) {
  arguments.insert(arguments.begin(), "shardtune");
  const std::vector<char*> argv = as_c_strings(arguments);
  const std::vector<char*> envp = as_c_strings(environment);
  const std::string failure = fmt::format("error: cannot run {}; start the studio again\n", program.string());
  const pid_t id = fork();
  if (id < 0) throw RunError("cannot start a process: {}", std::strerror(errno));
  if (id > 0) return id;
  for (const int signal : {SIGINT, SIGTERM, SIGPIPE}) std::signal(signal, SIG_DFL);
  keep_only(descriptors);
  if (detached) setsid();
  const pid_t grandchild = detached ? fork() : 0;
  if (grandchild > 0) _exit(0);
  if (grandchild == 0) execve(program.c_str(), argv.data(), envp.data());
  [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, failure.data(), failure.size());
  _exit(1);
}

int wait_for(pid_t id) {
  int status = 0;
  while (waitpid(id, &status, 0) < 0 && errno == EINTR) {
  }
  return status;
}

std::string tail_of(const File& file) {
  return read_range(file, std::max<int64_t>(file.size() - kMostMessageBytes, 0), kMostMessageBytes);
}

}  // namespace

std::string command_line(const Words& arguments) {
  std::string line = "shardtune";
  for (const std::string& word : arguments) line += " " + shell_quote(word);
  return line;
}

std::string error_in(const std::string& messages) {
  constexpr std::string_view kMark = "\nerror: ";
  const std::string all = "\n" + messages;
  const size_t start = all.rfind(kMark);
  if (start == std::string::npos) return "";
  const std::string error = all.substr(start + kMark.size());
  return error.substr(0, error.find_last_not_of('\n') + 1);
}

Piped::Piped(const fs::path& program, const Words& arguments, const Words& environment)
    : messages_(File::create_unnamed(Workspace::kOwnFolder, "the messages of a process")) {
  std::array<int, 2> in = {-1, -1};
  std::array<int, 2> out = {-1, -1};
  try {
    if (pipe2(in.data(), O_CLOEXEC) != 0 || pipe2(out.data(), O_CLOEXEC) != 0)
      throw RunError("cannot make a pipe: {}", std::strerror(errno));
    id_ = spawn(program, arguments, environment, {in[0], out[1], messages_.descriptor()}, /*detached=*/false);
  } catch (const RunError&) {
    for (const int end : {in[0], in[1], out[0], out[1]}) close(end);
    throw;
  }
  close(in[0]);
  close(out[1]);
  input_ = in[1];
  output_ = out[0];
}

Piped::~Piped() {
  send(SIGKILL);
  if (id_ != 0) wait_for(id_);
  close(input_);
  close(output_);
}

// If it has died, reading tells why.
void Piped::write(std::string_view text) const {
  while (!text.empty()) {
    const ssize_t count = ::write(input_, text.data(), text.size());
    if (count < 0 && errno != EINTR) return;
    text.remove_prefix(std::max<ssize_t>(count, 0));
  }
}

bool Piped::has_ended() const {
  siginfo_t child{};
  return id_ == 0 || (waitid(P_PID, id_, &child, WEXITED | WNOHANG | WNOWAIT) == 0 && child.si_pid != 0);
}

void Piped::send(int signal) const {
  if (id_ != 0) kill(id_, signal);
}

std::optional<std::string> Piped::read_line(const Abandoned& is_abandoned) {
  size_t end = unread_.find('\n');
  while (end == std::string::npos) {
    if (is_abandoned()) throw Refusal(Status::kBadInput, "the request was given up");
    pollfd wanted{output_, POLLIN, 0};
    if (poll(&wanted, 1, kPollMilliseconds) <= 0) continue;
    std::array<char, 16384> piece{};
    const ssize_t count = read(output_, piece.data(), piece.size());
    if (count <= 0) return std::nullopt;
    unread_.append(piece.data(), count);
    end = unread_.find('\n', unread_.size() - count);
  }
  std::string line = unread_.substr(0, end);
  unread_.erase(0, end + 1);
  return line;
}

void Piped::finish() {
  const int status = wait_for(std::exchange(id_, 0));
  if (WIFEXITED(status) && WEXITSTATUS(status) == 0) return;
  const std::string error = error_in(tail_of(messages_));
  throw Refusal(
      WIFEXITED(status) && WEXITSTATUS(status) == 2 ? Status::kBadInput : Status::kFailure,
      error.empty() ? "the process was killed, as happens when memory runs out; free some, and try again" : error);
}

Words Piped::messages() const {
  const std::string text = tail_of(messages_);
  Words lines;
  for (const auto line : std::views::split(text, '\n')) {
    if (!line.empty()) lines.emplace_back(line.begin(), line.end());
  }
  return lines;
}

Program::Program() : path_(fs::read_symlink("/proc/self/exe")), turns_(kMostAtOnce) {
  secrets_ = {environment_variable("SHARDTUNE_JUDGE_KEY").value_or("")};
  learn_own_token();
}

bool Program::learn_own_token() const {
  std::string token = hub::Settings::from_environment().token;
  if (token.empty()) return false;
  const std::scoped_lock lock(mutex_);
  if (std::ranges::count(secrets_, token) == 0) secrets_.push_back(std::move(token));
  return true;
}

Program::Outcome Program::run(const Words& arguments, const Abandoned& is_abandoned, bool bare) const {
  turns_.acquire();
  const auto release = [](std::counting_semaphore<>* turns) { turns->release(); };
  const std::unique_ptr<std::counting_semaphore<>, decltype(release)> turn(&turns_);
  Piped process(path_, arguments, bare ? Words() : environment({}));
  Outcome outcome;
  while (const std::optional<std::string> line = process.read_line(is_abandoned)) outcome.output += *line + "\n";
  process.finish();
  outcome.messages = process.messages();
  return outcome;
}

std::unique_ptr<Piped> Program::open(const Words& arguments, const Words& variables) const {
  return std::make_unique<Piped>(path_, arguments, environment(variables));
}

void Program::start_detached(const Words& arguments, const Words& variables, std::span<const int> descriptors) const {
  wait_for(
      spawn(path_, arguments, environment(variables), {descriptors.begin(), descriptors.end()}, /*detached=*/true));
}

Words Program::environment(Words variables) const {
  learn_own_token();
  {
    const std::scoped_lock lock(mutex_);
    if (!hub_token_.empty()) variables.push_back("HF_TOKEN=" + hub_token_);
  }
  Words all = variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    const auto is_replaced = [&](const std::string& own) { return text.starts_with(own.substr(0, own.find('=') + 1)); };
    const auto is_start = [&](std::string_view start) { return text.starts_with(start); };
    if (std::ranges::none_of(variables, is_replaced) && std::ranges::none_of(kLauncherVariables, is_start))
      all.emplace_back(text);
  }
  return all;
}

void Program::set_hub_token(const std::string& token) {
  const std::scoped_lock lock(mutex_);
  hub_token_ = token;
  if (std::ranges::count(secrets_, token) == 0) secrets_.push_back(token);
}

std::string Program::hub_token() const {
  const std::scoped_lock lock(mutex_);
  return hub_token_;
}

const char* Program::hub_token_source() const {
  const char* const otherwise = learn_own_token() ? "environment" : "none";
  const std::scoped_lock lock(mutex_);
  return hub_token_.empty() ? otherwise : "studio";
}

std::string Program::without_secrets(std::string text) const {
  const std::scoped_lock lock(mutex_);
  for (const std::string& secret : secrets_) {
    if (secret.size() < kShortestSecret) continue;
    for (size_t at = text.find(secret); at != std::string::npos; at = text.find(secret, at + secret.size()))
      text.replace(at, secret.size(), secret.size(), '*');
  }
  return text;
}

}  // namespace shardtune::studio
