#include "base/progress.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "base/quantity.h"

namespace shardtune {
namespace {

constexpr int kBarWidth = 16;
constexpr auto kRedrawInterval = std::chrono::milliseconds(100);
constexpr auto kPlainLineInterval = std::chrono::seconds(5);

}  // namespace

Progress::Progress(std::string label, int64_t total, int64_t done)
    : label_(std::move(label)), total_(std::max<int64_t>(total, 1)), done_at_start_(done) {}

Progress::~Progress() { log::status(""); }

void Progress::update(int64_t done, std::string_view detail) {
  const Clock::time_point now = Clock::now();
  const bool finished = done >= total_;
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
