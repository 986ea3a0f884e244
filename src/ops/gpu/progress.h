#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <stop_token>
#include <string>

// Whether this process's GPU is getting on with its work, for the watchdog of launch/gpu_watchdog.h. Any thread may
// call all of it.
namespace shardtune::ops::gpu {

// Has `probe` follow the thread's current stream from now on.
void watch_current_stream();

// Calls `launch`, which puts a collective on the current stream, between two events. The host runs ahead, so only those
// tell a collective that waits for other ranks from one that is queued behind a kernel that hangs.
void watch_collective(const std::function<void()>& launch);

// Lives around a call that returns only with someone's help, and so is no progress.
class BlockingCall {
 public:
  // The driver's, as in an allocation or a launch, or perhaps that of other ranks too.
  enum class Awaits : uint8_t { kDriver, kRanks };

  explicit BlockingCall(Awaits awaits = Awaits::kDriver);
  BlockingCall(const BlockingCall&) = delete;
  BlockingCall& operator=(const BlockingCall&) = delete;
  ~BlockingCall();

 private:
  Awaits awaits_;
};

// Lives around a call that may keep every other thread out of the driver for minutes, though nothing is wrong. It
// passes for progress until its allowance is spent.
class LongCall {
 public:
  explicit LongCall(std::chrono::milliseconds allowance);
  LongCall(const LongCall&) = delete;
  LongCall& operator=(const LongCall&) = delete;
  ~LongCall();

  // Takes `time` from the allowance of those under way. False if none was left.
  static bool spend(std::chrono::milliseconds time);

 private:
  BlockingCall call_;
};

struct Progress {
  // A round ends when all the work and calls that were under way at its start are done. CUDA lets the host run only
  // about a thousand launches ahead, so a round is short however long a step is.
  std::atomic<int64_t> rounds = 0;
  // For how long this round has been seen to wait for nothing but the GPU's own work, or its driver.
  std::atomic<int64_t> own_work_ms = 0;
};

// Goes through rounds until stopped. It may block in a driver that hangs, so another thread must judge `progress`.
// Throws GpuFault once any work on the GPU has failed.
void probe(int gpu, Progress& progress, const std::stop_token& stop);

// How often `probe` has looked at the GPU, about 20 times a second, and how often it found work there. As with
// nvidia-smi, a collective that waits for other ranks is work.
struct Activity {
  int64_t looks = 0;
  int64_t busy_looks = 0;
};
Activity activity();

// Aborted collectives end as if they had succeeded. So from now on, waits for the GPU throw GpuFault.
void discard_results(const std::string& reason);
void throw_if_discarded();

}  // namespace shardtune::ops::gpu
