#include "ops/gpu/progress.h"

#include <algorithm>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <vector>

#include "ops/gpu.h"
#include "ops/gpu/driver.h"

namespace shardtune::ops::gpu {
namespace {

constexpr std::chrono::milliseconds kProbeInterval{50};

using ProbeEvent = std::shared_ptr<void>;  // Null if the stream was idle.

struct QueuedCollective {
  ProbeEvent reached;
  ProbeEvent finished;
};

// Never held in a call of the driver.
std::mutex watch_mutex;
// ATen's streams are pooled and never destroyed, so none has to be forgotten.
std::set<void*> watched_streams;
std::deque<QueuedCollective> queued_collectives;  // Of all streams, oldest first.
std::optional<std::string> discarded_for;
Activity seen_activity;
int long_calls = 0;
std::chrono::milliseconds long_calls_allowance{};

struct CallCounts {
  std::atomic<int64_t> begun = 0;
  std::atomic<int64_t> ended = 0;
};
CallCounts driver_calls;
CallCounts calls_with_ranks;

CallCounts& counts_of(BlockingCall::Awaits awaits) {
  return awaits == BlockingCall::Awaits::kDriver ? driver_calls : calls_with_ranks;
}

template <typename T>
T snapshot_of(const T& shared) {
  const std::scoped_lock lock(watch_mutex);
  return shared;
}

bool has_passed(const ProbeEvent& event) { return !event || driver::is_done(event.get()); }

std::vector<ProbeEvent> record_on_streams(int gpu) {
  std::vector<ProbeEvent> events;
  for (void* const stream : snapshot_of(watched_streams)) {
    driver::make_current(gpu);
    events.push_back(driver::record_if_busy(stream));
  }
  return events;
}

void count_look(const std::vector<ProbeEvent>& unfinished) {
  const std::scoped_lock lock(watch_mutex);
  ++seen_activity.looks;
  if (std::ranges::any_of(unfinished, [](const ProbeEvent& event) { return event != nullptr; }))
    ++seen_activity.busy_looks;
}

// Only the oldest unfinished one can tell: NCCL holds the later ones behind it, and whatever is queued before it
// depends on no collective that is still under way.
bool collective_awaits_peers() {
  for (const QueuedCollective& collective : snapshot_of(queued_collectives)) {
    if (!has_passed(collective.finished)) return has_passed(collective.reached);
    const std::scoped_lock lock(watch_mutex);
    queued_collectives.pop_front();
  }
  return false;
}

}  // namespace

void watch_current_stream() {
  void* const stream = driver::current_stream();
  const std::scoped_lock lock(watch_mutex);
  watched_streams.insert(stream);
}

void watch_collective(const std::function<void()>& launch) {
  void* const stream = driver::current_stream();
  QueuedCollective collective{.reached = driver::record_if_busy(stream)};
  launch();
  collective.finished = driver::record_if_busy(stream);
  const std::scoped_lock lock(watch_mutex);
  if (collective.finished) queued_collectives.push_back(std::move(collective));
}

BlockingCall::BlockingCall(Awaits awaits) : awaits_(awaits) { ++counts_of(awaits_).begun; }
BlockingCall::~BlockingCall() { ++counts_of(awaits_).ended; }

LongCall::LongCall(std::chrono::milliseconds allowance) {
  const std::scoped_lock lock(watch_mutex);
  ++long_calls;
  long_calls_allowance += allowance;
}

LongCall::~LongCall() {
  const std::scoped_lock lock(watch_mutex);
  if (--long_calls == 0) long_calls_allowance = {};
}

bool LongCall::spend(std::chrono::milliseconds time) {
  const std::scoped_lock lock(watch_mutex);
  const bool had_some = long_calls_allowance.count() > 0;
  long_calls_allowance -= std::min(time, long_calls_allowance);
  return had_some;
}

void probe(int gpu, Progress& progress, const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    const int64_t with_driver = driver_calls.begun;
    const int64_t with_ranks = calls_with_ranks.begun;
    std::vector<ProbeEvent> events = record_on_streams(gpu);
    for (bool is_pending = true; is_pending;) {
      count_look(events);
      std::this_thread::sleep_for(kProbeInterval);
      if (stop.stop_requested()) return;
      const bool is_excused = collective_awaits_peers() || snapshot_of(long_calls_allowance).count() > 0;
      std::erase_if(events, has_passed);
      const bool awaits_gpu = !events.empty() || driver_calls.ended < with_driver;
      progress.own_work_ms = awaits_gpu && !is_excused ? progress.own_work_ms + kProbeInterval.count() : 0;
      is_pending = awaits_gpu || calls_with_ranks.ended < with_ranks;
    }
    ++progress.rounds;
  }
}

Activity activity() { return snapshot_of(seen_activity); }

void discard_results(const std::string& reason) {
  const std::scoped_lock lock(watch_mutex);
  discarded_for = reason;
}

void throw_if_discarded() {
  const std::scoped_lock lock(watch_mutex);
  if (discarded_for) throw GpuFault("{}", *discarded_for);
}

}  // namespace shardtune::ops::gpu
