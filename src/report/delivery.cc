#include "report/delivery.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "report/mlflow.h"
#include "report/wandb.h"
#include "run/run_folder.h"

namespace shardtune::report {
namespace {

using Clock = std::chrono::steady_clock;
using run::RunFolder;

constexpr std::chrono::milliseconds kTick{20};
constexpr std::chrono::seconds kSendInterval{2};
constexpr std::chrono::seconds kLongestRetryPause{60};

void close_stream(int descriptor) {
  const int nowhere = open("/dev/null", O_RDWR | O_CLOEXEC);
  dup2(nowhere, descriptor);
  close(nowhere);
}

// This process outlives a signal to the run by a moment, and must then keep none of the run's locks and pipes open.
// Without a terminal, nothing that it starts can ask for a login.
void stand_apart() {
  setsid();
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGPIPE}) std::signal(signal, SIG_IGN);
  std::signal(SIGCHLD, SIG_DFL);
  const std::vector<fs::path> inherited(fs::directory_iterator("/proc/self/fd"), fs::directory_iterator());
  for (const fs::path& link : inherited) {
    if (const int descriptor = std::stoi(link.filename()); descriptor > STDERR_FILENO) close(descriptor);
  }
  close_stream(STDIN_FILENO);
  close_stream(STDOUT_FILENO);
}

// The run's progress bar may be on the terminal's last line. It is drawn again after the next step.
void say(const std::string& text) {
  log::status("");
  log::line(text);
}

class Delivery {
 public:
  Delivery(std::string name, const recipe::ReportOptions& options, const RunNews& news, const ForkedProcess& self)
      : name_(std::move(name)), title_(title_of(name_)), options_(options), news_(news), self_(self) {}

  [[noreturn]] void run() {
    std::thread([this] { keep_time(); }).detach();
    for (std::chrono::seconds pause = kSendInterval;; sleep_unless_ended(pause)) {
      const bool is_last_try = ending().has_value();
      try {
        catch_up();
        pause = kSendInterval;
      } catch (const InputError& error) {
        say(fmt::format("warning: nothing goes to {}: {}. The same command then sends the whole run", title_,
                        error.what()));
        self_.exit(0);
      } catch (const std::exception& error) {
        if (is_last_try) self_.exit(1, error.what());
        if (!ending() && !std::exchange(is_down_, true))
          say(fmt::format("warning: {} will get the steps later, and training goes on: {}", title_, error.what()));
        tracker_.reset();
        pause = std::min(2 * pause, kLongestRetryPause);
      }
    }
  }

 private:
  std::optional<Ending> ending() const {
    if (news_.has_started && news_.start == Start::kAlreadyFinished) return Ending::kFinished;
    if (news_.has_ended) return news_.ending;
    return is_orphaned_ ? std::optional(Ending::kFailed) : std::nullopt;
  }

  void sleep_unless_ended(std::chrono::seconds pause) const {
    for (const auto end = Clock::now() + pause; !ending() && Clock::now() < end;) std::this_thread::sleep_for(kTick);
  }

  // On a thread of its own, since the other may be waiting for a server that hangs.
  [[noreturn]] void keep_time() {
    for (bool has_ended = false; !has_ended; std::this_thread::sleep_for(kTick)) {
      is_orphaned_ = getppid() != news_.parent;
      has_ended = ending().has_value();
      if (news_.has_started && !holds_folder_) hold_folder();
    }
    if (!holds_folder_) self_.exit(0);
    if (is_orphaned_) close_stream(STDERR_FILENO);
    const Clock::time_point ended = Clock::now();
    while (Clock::now() < std::clamp(allowed_until_.load(), ended + kPatience, ended + kLongestWait))
      std::this_thread::sleep_for(kTick);
    self_.exit(1, Clock::now() < ended + kLongestWait ? "it does not answer" : "there was too much to wait for");
  }

  // A descriptor follows the folder if it is renamed.
  void hold_folder() {
    const fs::path folder = news_.folder.data();
    const int held = open((news_.has_local_replicas ? folder / ".." : folder).c_str(), O_DIRECTORY | O_CLOEXEC);
    if (held < 0) self_.exit(1, "the run's folder cannot be opened");
    output_ = fmt::format("/proc/self/fd/{}", held);
    holds_folder_ = true;
  }

  void catch_up() {
    if (!tracker_) open_tracker();
    // In this order, so that the last update is of whole logs.
    std::optional<Ending> ended = ending();
    const std::vector<fs::path> folders = run_folders();
    curves_.update(folders);
    // A run that its caller ends early has a result too.
    const auto is_finished = [](const fs::path& folder) { return RunFolder(folder).took_last_step(); };
    if (ended == Ending::kFinished && std::ranges::none_of(folders, is_finished)) ended = Ending::kStopped;
    tracker_->send(curves_, ended);
    if (ended) self_.exit(0);
    if (std::exchange(is_down_, false)) say(fmt::format("{} answers again, and has caught up", title_));
  }

  void open_tracker() {
    const AllowTime allow_time = [this](std::chrono::seconds time) { allowed_until_ = Clock::now() + time; };
    // Before the run is prepared, so that a missing client or address is told at once.
    std::unique_ptr<Tracker> tracker = (name_ == "mlflow" ? make_mlflow : make_wandb)(options_, allow_time);
    Record& record = record_ ? *record_ : open_record();
    const std::optional<std::string> place = tracker->open(record, /*is_running=*/!ending());
    if (!place) self_.exit(0);
    if (place_ != *place) say(fmt::format("{}: {}", title_, place_ = *place));
    tracker_ = std::move(tracker);
  }

  Record& open_record() {
    while (!holds_folder_) std::this_thread::sleep_for(kTick);
    const fs::path folder = news_.has_local_replicas ? output_ / fs::path(news_.folder.data()).filename() : output_;
    return record_.emplace(output_, name_, RunFolder::read_fingerprint(folder), news_.start == Start::kFromStepOne);
  }

  std::vector<fs::path> run_folders() const {
    if (!news_.has_local_replicas) return {output_};
    std::vector<fs::path> folders;
    std::error_code deleted;
    for (const fs::path& folder : fs::directory_iterator(output_, deleted)) {
      if (folder.filename().native().starts_with(RunFolder::kReplicaPrefix)) folders.push_back(folder);
    }
    return folders;
  }

  const std::string name_;
  const std::string title_;
  const recipe::ReportOptions& options_;
  const RunNews& news_;
  const ForkedProcess& self_;
  std::atomic<bool> is_orphaned_ = false;
  std::atomic<Clock::time_point> allowed_until_;
  std::atomic<bool> holds_folder_ = false;
  fs::path output_;  // Once it does.
  std::optional<Record> record_;
  Curves curves_;
  std::unique_ptr<Tracker> tracker_;
  std::string place_;
  bool is_down_ = false;
};

}  // namespace

std::string title_of(const std::string& tracker) { return tracker == "mlflow" ? "MLflow" : "W&B"; }

void deliver(const std::string& tracker, const recipe::ReportOptions& options, const RunNews& news,
             const ForkedProcess& self) {
  stand_apart();
  Delivery(tracker, options, news, self).run();
}

}  // namespace shardtune::report
