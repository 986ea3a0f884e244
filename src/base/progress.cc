#include "base/progress.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <utility>

#include "base/environment.h"
#include "base/json.h"
#include "base/log.h"
#include "base/quantity.h"

namespace shardtune {
namespace {

constexpr int kBarWidth = 16;
constexpr auto kRedrawInterval = std::chrono::milliseconds(100);
constexpr auto kReportInterval = std::chrono::milliseconds(250);
constexpr auto kPlainLineInterval = std::chrono::seconds(5);

// It is only ever shown, so it need not reach the disk, and a failure is no reason to stop.
void report(const Json& update) {
  const std::optional<std::string> path = environment_variable(kProgressVariable);
  if (!path) return;
  const std::string staged = fmt::format("{}.{}.partial", *path, getpid());
  std::ofstream(staged) << update.dump(-1, ' ', false, Json::error_handler_t::replace);
  std::error_code ignored;
  fs::rename(staged, *path, ignored);
}

}  // namespace

Progress::Progress(std::string label, int64_t total, int64_t done)
    : label_(std::move(label)), total_(std::max<int64_t>(total, 1)), done_at_start_(done) {}

Progress::~Progress() { log::status(""); }

void Progress::update(int64_t done, std::string_view detail) {
  const Clock::time_point now = Clock::now();
  const bool finished = done >= total_;
  if (now >= next_report_ || finished) {
    report({{"label", label_}, {"detail", detail}, {"fraction", static_cast<double>(done) / total_}});
    next_report_ = now + kReportInterval;
  }
  if (now < next_print_ && !finished) return;

  const double elapsed = std::chrono::duration<double>(now - start_).count();
  std::string time;
  if (finished) {
    time = fmt::format("  took {}", format_duration(elapsed));
  } else if (done > done_at_start_) {
    time = fmt::format("  {} left", format_duration(elapsed * (total_ - done) / (done - done_at_start_)));
  }

  if (log::is_terminal() && !finished) {
    const int64_t filled = done * kBarWidth / total_;
    log::status(fmt::format("{} [{:=<{}}{:<{}}] {}{}", label_, "", filled, "", kBarWidth - filled, detail, time));
    next_print_ = now + kRedrawInterval;
  } else {
    log::status("");
    log::info("{}: {}{}", label_, detail, time);
    next_print_ = now + kPlainLineInterval;
  }
}

}  // namespace shardtune
