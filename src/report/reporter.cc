#include "report/reporter.h"

#include <unistd.h>

#include <csignal>
#include <set>
#include <thread>

#include "base/log.h"
#include "base/shared_memory.h"
#include "launch/stop_request.h"

namespace shardtune::report {

// It notices by itself that it is orphaned, and then records that the run has failed.
Reporter::Sender::Sender(const std::string& tracker, const recipe::ReportOptions& options, const RunNews& news)
    : title(title_of(tracker)),
      process({.name = "the process that reports to " + title, .signal_if_orphaned = 0},
              [&](const ForkedProcess& self) { deliver(tracker, options, news, self); }) {}

Reporter::Reporter(const recipe::ReportOptions& options, bool has_local_replicas)
    : news_(share_with_children<RunNews>(1)) {
  news_[0].has_local_replicas = has_local_replicas;
  news_[0].parent = getpid();
  // If whoever started us ignores this signal, a sender's status would be thrown away.
  if (!options.to.empty()) std::signal(SIGCHLD, SIG_DFL);
  for (const std::string& tracker : std::set(options.to.begin(), options.to.end()))
    senders_.emplace_back(tracker, options, news_[0]);
}

void Reporter::follow(const fs::path& folder, Start start) const {
  RunNews& news = news_[0];
  if (news.is_claimed.exchange(true)) return;
  folder.native().copy(news.folder.data(), news.folder.size() - 1);
  news.start = start;
  news.has_started = true;
}

fs::path Reporter::report(const std::function<fs::path()>& train) {
  fs::path result;
  try {
    result = train();
  } catch (const launch::Stopped&) {
    finish(Ending::kStopped);
    throw;
  } catch (const std::exception&) {
    finish(Ending::kFailed);
    throw;
  }
  finish(Ending::kFinished);
  return result;
}

void Reporter::finish(Ending ending) {
  news_[0].ending = ending;
  news_[0].has_ended = true;
  // A sender gives up by itself, unless it is frozen. A new request to stop ends the wait.
  const auto deadline = std::chrono::steady_clock::now() + kLongestWait + std::chrono::seconds(1);
  const bool was_stopped = launch::stop_requested();
  for (auto& [title, process] : senders_) {
    log::status(fmt::format("sending the last steps to {}", title));
    while (!process.poll() && std::chrono::steady_clock::now() < deadline && launch::stop_requested() == was_stopped)
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    log::status("");
    const std::optional<ProcessExit> exit = process.poll();
    if (!news_[0].has_started || (exit && exit->status == 0 && exit->signal == 0)) continue;
    const std::string cause = !exit               ? "it was not waited for"
                              : exit->signal != 0 ? process.describe_failure()
                                                  : process.last_words();
    log::warn("{} is not up to date: {}; the same command sends the rest, even once the run has finished", title,
              cause);
  }
  senders_.clear();
}

}  // namespace shardtune::report
