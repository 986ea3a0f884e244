#include "base/profile.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <mutex>
#include <utility>

namespace shardtune::profile {
namespace {

// Some 20 MB of JSON for each rank.
constexpr size_t kMostEvents = 200'000;

// The time for which at least one background thread has been in a span of one kind.
class Stopwatch {
 public:
  void enter(double now) {
    if (inside_++ == 0) since_ = now;
  }
  void leave(double now) {
    if (--inside_ == 0) total_ += now - since_;
  }
  double read(double now) const { return total_ + (inside_ > 0 ? now - since_ : 0); }

 private:
  int inside_ = 0;
  double since_ = 0;
  double total_ = 0;
};

struct Recorder {
  double now() const { return std::chrono::duration<double>(std::chrono::steady_clock::now() - origin).count(); }

  Stopwatch* background(Kind kind) { return kind == Kind::kPeers ? &peers : kind == Kind::kDisk ? &disk : nullptr; }

  std::mutex mutex;
  std::chrono::steady_clock::time_point origin;
  std::vector<Event> events;
  Totals totals;
  Stopwatch peers;
  Stopwatch disk;
  int threads = 0;
};

Recorder& recorder() {
  static Recorder instance;
  return instance;
}

std::atomic<bool> is_requested = false;
std::atomic<bool> is_recording = false;
thread_local int thread_index = -1;
thread_local bool is_inside_span = false;

}  // namespace

void request() { is_requested = true; }
bool requested() { return is_requested; }

void start() {
  if (!requested()) return;
  Recorder& state = recorder();
  const std::scoped_lock lock(state.mutex);
  state.origin = std::chrono::steady_clock::now();
  state.events.clear();
  state.events.reserve(kMostEvents);
  state.totals = {};
  thread_index = 0;
  is_recording = true;
}

Totals take_totals() {
  const std::scoped_lock lock(recorder().mutex);
  return std::exchange(recorder().totals, {});
}

std::vector<Event> stop() {
  is_recording = false;
  const std::scoped_lock lock(recorder().mutex);
  return std::exchange(recorder().events, {});
}

Span::Span(std::string_view name, Kind kind, double operations) : name_(name), kind_(kind), operations_(operations) {
  if (!is_recording.load(std::memory_order_relaxed) || is_inside_span) return;
  is_inside_span = kind != Kind::kStep;
  Recorder& state = recorder();
  const std::scoped_lock lock(state.mutex);
  if (thread_index < 0) thread_index = ++state.threads;
  begin_ = state.now();
  background_at_begin_ = {state.peers.read(begin_), state.disk.read(begin_)};
  if (Stopwatch* watch = state.background(kind); watch != nullptr && thread_index != 0) watch->enter(begin_);
}

Span::~Span() {
  if (begin_ < 0) return;
  is_inside_span = false;
  Recorder& state = recorder();
  const std::scoped_lock lock(state.mutex);
  const double end = state.now();
  const double seconds = end - begin_;
  // Within the reserved room, so that this cannot throw.
  if (state.events.size() < state.events.capacity())
    state.events.push_back({name_, kind_, thread_index, begin_, seconds});
  if (thread_index != 0) {
    if (Stopwatch* watch = state.background(kind_)) watch->leave(end);
    return;
  }

  Totals& totals = state.totals;
  switch (kind_) {
    case Kind::kStep:
      break;
    case Kind::kKernel: {
      KernelTotal& kernel = totals.kernels[name_];
      kernel = {kernel.calls + 1, kernel.seconds + seconds, kernel.operations + operations_};
      break;
    }
    case Kind::kPeers:
      totals.on_peers += seconds;
      break;
    case Kind::kDisk:
      totals.on_disk += seconds;
      break;
    case Kind::kHandover: {
      const double peers = state.peers.read(end) - background_at_begin_[0];
      const double disk = std::min(state.disk.read(end) - background_at_begin_[1], seconds - peers);
      totals.on_peers += peers;
      totals.on_disk += disk;
      totals.on_background += seconds - peers - disk;
      break;
    }
  }
}

}  // namespace shardtune::profile
