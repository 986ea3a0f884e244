#include "studio/task.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <sstream>
#include <thread>

#include "base/error.h"
#include "base/json.h"
#include "base/progress.h"
#include "studio/line_log.h"
#include "studio/lock_holders.h"
#include "studio/workspace.h"

namespace shardtune::studio {
namespace {

constexpr int64_t kTailBytes = 16 << 10;
// A killed process holds its lock until the system has freed its memory.
constexpr auto kPatienceForAKill = std::chrono::seconds(10);

Json object_in(const fs::path& file) {
  const std::vector<Json> objects = last_objects(file, kTailBytes);
  return objects.empty() ? Json() : objects.back();
}

std::string last_line_of(std::string text) {
  while (text.ends_with('\n')) text.pop_back();
  return text.substr(text.rfind('\n') + 1);
}

}  // namespace

Task::Task(const fs::path& run, const std::string& name) : folder_(run / Workspace::kOwnFolder / name) {}

void Task::start(const Program& program, const Words& arguments, const Json& note) const {
  create_private_folder(folder_.parent_path());
  create_folder(folder_);
  const File lock(lock_file(), File::Mode::kUpdate);
  expect(!is_alive(), "a task that has ended");
  // It waits only for those that ask whether the task is alive.
  flock(lock.descriptor(), LOCK_EX);
  const File input("/dev/null", File::Mode::kRead);
  const File output(result_file(), File::Mode::kCreate);
  const File log(log_file(), File::Mode::kUpdate);
  fcntl(log.descriptor(), F_SETFL, O_APPEND);
  log.append(log.size() == 0 ? "" : "\n");
  log.append(command_line(arguments) + "\n");
  fs::remove(folder_ / "progress");
  write_file_atomically(folder_ / "attempt", to_text({{"log_start", log.size()}, {"note", note}}));
  const std::array descriptors = {input.descriptor(), output.descriptor(), log.descriptor(), lock.descriptor()};
  program.start_detached(arguments, {fmt::format("{}={}", kProgressVariable, (folder_ / "progress").string())},
                         descriptors);
}

void Task::discard() const {
  const auto deadline = std::chrono::steady_clock::now() + kPatienceForAKill;
  while (is_alive()) {
    for (const pid_t id : first_holders(lock_file())) kill(id, SIGKILL);
    if (std::chrono::steady_clock::now() > deadline)
      throw Refusal(Status::kWrongState, "its process has not ended; it may be another user's, or on another host");
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  fs::remove(folder_ / "attempt");
  forget_result();
}

bool Task::is_alive() const { return is_locked(lock_file()); }

Json Task::note() const {
  const Json attempt = object_in(folder_ / "attempt");
  return attempt.is_object() ? attempt.value("note", Json()) : Json();
}

Json Task::progress() const { return object_in(folder_ / "progress"); }

std::string Task::messages() const {
  const Json attempt = object_in(folder_ / "attempt");
  return attempt.is_object() ? read_tail(log_file(), kTailBytes, attempt.value("log_start", int64_t{0})) : "";
}

std::string Task::last_message() const { return last_line_of(messages()); }

std::string Task::error() const { return error_in(messages()); }

ErrorCode Task::error_code() const { return ErrorCode::printed_in(messages()); }

bool Task::was_stopped() const { return ("\n" + messages()).find(fmt::format("\n{}", kStopMark)) != std::string::npos; }

Words Task::warnings() const {
  constexpr std::string_view kMark = "warning: ";
  Words found;
  std::istringstream lines(messages());
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with(kMark)) found.push_back(line.substr(kMark.size()));
  }
  return found;
}

std::string Task::result() const { return last_line_of(read_tail(result_file(), kTailBytes)); }

bool has_live_task(const fs::path& run) {
  std::error_code absent;
  return std::ranges::any_of(fs::directory_iterator(run / Workspace::kOwnFolder, absent), [&](const auto& entry) {
    return entry.is_directory(absent) && Task(run, entry.path().filename()).is_alive();
  });
}

}  // namespace shardtune::studio
