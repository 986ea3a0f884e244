#include "studio/program.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <ranges>

#include "base/environment.h"
#include "base/error.h"
#include "base/process.h"
#include "base/spelling.h"
#include "base/trim.h"
#include "hub/settings.h"
#include "reward/settings.h"
#include "studio/line_log.h"
#include "studio/workspace.h"

namespace shardtune::studio {
namespace {

constexpr int kMostAtOnce = 4;
constexpr reproc::milliseconds kPollInterval{100};
constexpr int64_t kMostMessageBytes = 64 << 10;
// Masking a shorter one would garble ordinary text.
constexpr size_t kShortestSecret = 8;
// With these, a studio that a job scheduler started would make each run a rank or a replica of that job.
constexpr std::array kLauncherVariables = {
    "RANK=",       "WORLD_SIZE=", "LOCAL_RANK=", "LOCAL_WORLD_SIZE=", "SLURM_PROCID=",
    "SLURM_STEP_", "OMPI_COMM_",  "TORCHFT_",    "REPLICA_GROUP_ID="};

Words argv_of(const std::string& program, Words arguments) {
  arguments.insert(arguments.begin(), program);
  return arguments;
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
  return std::string(trim_end(std::string_view(all).substr(start + kMark.size()), "\n"));
}

Piped::Piped(const fs::path& program, const Words& arguments, const Words& environment)
    : messages_(File::create_unnamed(Workspace::kOwnFolder, "the messages of a process")) {
  const std::vector<char*> variables = as_c_strings(environment);
  reproc::options options;
  options.env.behavior = reproc::env::empty;
  options.env.extra = static_cast<const char* const*>(variables.data());
  options.redirect.err = {.type = reproc::redirect::handle_, .handle = messages_.descriptor()};
  options.stop.first = {reproc::stop::kill, reproc::infinite};
  if (const std::error_code error = process_.start(argv_of(program, arguments), options))
    throw RunError("cannot run {}: {}; start the studio again", program.string(), error.message());
}

// If it has died, reading tells why.
void Piped::write(std::string_view text) {
  while (!text.empty()) {
    const auto [count, error] = process_.write(reinterpret_cast<const uint8_t*>(text.data()), text.size());
    if (error && error != std::errc::interrupted) return;
    if (!error) text.remove_prefix(count);
  }
}

bool Piped::has_ended() { return !process_.wait(reproc::milliseconds(0)).second; }

void Piped::send(int signal) {
  if (!has_ended()) kill(process_.pid().first, signal);
}

std::optional<std::string> Piped::read_line(const Abandoned& is_abandoned) {
  size_t end = unread_.find('\n');
  while (end == std::string::npos) {
    if (is_abandoned()) throw Refusal(Status::kBadInput, "the request was given up");
    const auto [events, failure] = process_.poll(reproc::event::out, kPollInterval);
    if (failure == std::errc::broken_pipe) return std::nullopt;
    if (failure || (events & reproc::event::out) == 0) continue;
    std::array<uint8_t, 16384> piece{};
    const auto [count, error] = process_.read(reproc::stream::out, piece.data(), piece.size());
    if (error) return std::nullopt;
    unread_.append(piece.begin(), piece.begin() + count);
    end = unread_.find('\n', unread_.size() - count);
  }
  std::string line = unread_.substr(0, end);
  unread_.erase(0, end + 1);
  return line;
}

void Piped::finish() {
  const int status = process_.wait(reproc::infinite).first;
  if (status == 0) return;
  const std::string messages = tail_of(messages_);
  const std::string error = error_in(messages);
  throw Refusal(
      status == 2 ? Status::kBadInput : Status::kFailure,
      error.empty() ? "the process was killed, as happens when memory runs out; free some, and try again" : error, "",
      ErrorCode::printed_in(messages));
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
  // If whoever started us ignores this signal, the status of each process would be thrown away.
  std::signal(SIGCHLD, SIG_DFL);
  for (const char* name : {"SHARDTUNE_JUDGE_KEY", "WANDB_API_KEY", "MLFLOW_TRACKING_TOKEN", "MLFLOW_TRACKING_PASSWORD"})
    secrets_.push_back(environment_variable(name).value_or(""));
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
  shardtune::start_detached(path_, argv_of("shardtune", arguments), environment(variables),
                            {descriptors.begin(), descriptors.end()},
                            fmt::format("error: cannot run {}; start the studio again\n", path_.string()));
}

Words Program::environment(Words variables) const {
  learn_own_token();
  {
    const std::scoped_lock lock(mutex_);
    if (!hub_token_.empty()) variables.push_back("HF_TOKEN=" + hub_token_);
  }
  variables.push_back(fmt::format("{}=1", reward::kNoCodeVariable));
  variables.push_back(fmt::format("{}=1", kErrorCodesVariable));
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
