#include "plan/timing/stopwatch.h"

#include <algorithm>
#include <ctime>
#include <vector>

namespace shardtune::timing {
namespace {

// The system adds other threads' time to the process's only at its ticks, which are up to 4 ms apart.
constexpr double kShortestReading = 0.005;
constexpr size_t kFewestReadings = 3;

double seconds_on(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

}  // namespace

double wall_seconds() { return seconds_on(CLOCK_MONOTONIC); }

// On an idle machine the call would take no less than this thread's CPU time, or than all its threads' spread over the
// cores. One of the two is close, since a thread that waits for the others spins.
double Stopwatch::time_once(const std::function<void()>& call) const {
  const double wall = wall_seconds();
  const double thread = seconds_on(CLOCK_THREAD_CPUTIME_ID);
  const double process = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
  call();
  const double used =
      std::max(seconds_on(CLOCK_THREAD_CPUTIME_ID) - thread, (seconds_on(CLOCK_PROCESS_CPUTIME_ID) - process) / cores_);
  return used > 0 ? std::min(used, wall_seconds() - wall) : wall_seconds() - wall;
}

double Stopwatch::time(const std::function<void()>& call, ops::Queue& queue, double budget) {
  int64_t calls = 1;
  const auto call_all = [&] {
    for (int64_t i = 0; i < calls; ++i) call();
    queue.finish();
  };
  call_all();  // It may compile a kernel, or be the first to touch its memory.
  const double start = wall_seconds();
  const double process = seconds_on(CLOCK_PROCESS_CPUTIME_ID);
  std::vector<double> readings;
  while (readings.size() < kFewestReadings || wall_seconds() < start + budget) {
    const double before = wall_seconds();
    const double used = time_once(call_all);
    const double seconds = queue.is_on_host() ? used : wall_seconds() - before;
    if (seconds >= kShortestReading) {
      readings.push_back(seconds / static_cast<double>(calls));
    } else {
      calls *= 2;
    }
  }
  share_of_cores_ = (seconds_on(CLOCK_PROCESS_CPUTIME_ID) - process) / cores_ / (wall_seconds() - start);
  // The lower quartile: most errors make a reading longer, but the shortest may owe something to a late tick.
  std::ranges::sort(readings);
  return readings[readings.size() / 4];
}

}  // namespace shardtune::timing
