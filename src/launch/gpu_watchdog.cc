#include "launch/gpu_watchdog.h"

#include <atomic>
#include <chrono>
#include <cstdlib>
#include <future>
#include <optional>
#include <utility>

#include "base/sudden_exit.h"
#include "comm/hand_over.h"
#include "launch/process_limits.h"
#include "ops/gpu.h"
#include "ops/gpu/errors.h"

namespace shardtune::launch {
namespace {

constexpr comm::Duration kJudgeInterval{50};
// Longer than the heartbeat's, which knows whether another rank's end was a loss or a failure.
constexpr comm::Duration kTimeToUnwind{6000};
// For the news of progress to come from the farthest rank.
constexpr comm::Duration kProgressDelay{2000};
// For the news of why a peer has gone.
constexpr comm::Duration kVerdictDelay{1000};

template <typename Error>
bool is_a(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::exception& error) {
    return dynamic_cast<const Error*>(&error) != nullptr;
  }
}

std::string text_of(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::exception& error) {
    return explain(error);
  }
}

void await_verdict_briefly(comm::WatchedGroup& hosts) {
  std::promise<void> heard;
  const std::future<void> news = heard.get_future();
  const std::jthread listener([&](const std::stop_token& stop) {
    if (hosts.await_verdict(stop)) heard.set_value();
  });
  news.wait_for(kVerdictDelay);
}

std::atomic<GpuWatchdog*> on_duty = nullptr;
std::terminate_handler usual_terminate = nullptr;

// ATen's allocators throw CUDA's errors from destructors too. Without this the rank would dump core, and not say why.
[[noreturn]] void terminate_for_gpu_fault() {
  GpuWatchdog* const watchdog = on_duty;
  if (watchdog != nullptr && std::current_exception()) {
    const std::exception_ptr error = ops::gpu::sort_error(std::current_exception());
    if (is_a<ops::GpuFault>(error)) exit_suddenly(watchdog->fail(error));
  }
  usual_terminate();
  std::abort();
}

}  // namespace

GpuWatchdog::GpuWatchdog(int gpu, comm::Duration timeout, comm::WatchedGroup* hosts, comm::DeviceLinks* links)
    : gpu_(gpu), timeout_(timeout), hosts_(hosts), links_(links) {
  on_duty = this;
  usual_terminate = std::set_terminate(terminate_for_gpu_fault);
  judge_ = std::jthread([this](const std::stop_token& stop) { judge(stop); });
  prober_ = std::jthread([this](const std::stop_token& stop) {
    try {
      ops::gpu::probe(gpu_, progress_, stop);
    } catch (const std::exception&) {
      fail(std::current_exception());
    }
  });
  if (hosts_ == nullptr) return;
  lookout_ = std::jthread([this](const std::stop_token& stop) {
    if (const auto verdict = hosts_->await_verdict(stop)) fail(std::make_exception_ptr(comm::PeerLost("{}", *verdict)));
  });
}

GpuWatchdog::~GpuWatchdog() {
  std::set_terminate(usual_terminate);
  on_duty = nullptr;
}

std::exception_ptr GpuWatchdog::fail(const std::exception_ptr& error) {
  const std::scoped_lock lock(mutex_);
  const bool is_fault = is_a<ops::GpuFault>(error);
  const bool is_echo = is_a<comm::PeerLost>(error);
  // A mistake of this rank's own says more than the news that another has made it too.
  if (first_error_) return is_a<comm::PeerLost>(first_error_) && !is_fault && !is_echo ? error : first_error_;
  first_error_ = error;
  const std::string text = text_of(error);
  ops::gpu::discard_results(text);
  if (hosts_ == nullptr) return error;
  // A broken connection mostly follows from a peer's end. If none comes to light, only this rank knows the cause.
  if (is_echo) await_verdict_briefly(*hosts_);
  is_fault || is_echo ? hosts_->report_loss(text) : hosts_->report_failure(text);
  hosts_->abandon(text);
  links_->abort();
  return error;
}

std::exception_ptr GpuWatchdog::first_error() {
  const std::scoped_lock lock(mutex_);
  return first_error_;
}

void GpuWatchdog::judge(const std::stop_token& stop) {
  comm::AwakeClock clock(kJudgeInterval);
  comm::Duration progress_at{};
  std::optional<comm::Duration> failed_at;
  for (int64_t rounds = 0; !stop.stop_requested(); std::this_thread::sleep_for(kJudgeInterval)) {
    const comm::Duration now = clock.read();
    if (const std::exception_ptr error = first_error()) {
      if (!failed_at) failed_at = now;
      if (now - *failed_at > comm::HandOver::time_to_end(kTimeToUnwind)) exit_suddenly(error);
      continue;
    }
    const int64_t before = std::exchange(rounds, progress_.rounds);
    const bool is_excused = ops::gpu::LongCall::spend(kJudgeInterval);
    if (rounds != before || is_excused) {
      progress_at = now;
      if (hosts_ != nullptr) hosts_->report_progress();
    }
    check_deadlines(now - progress_at);
    try {
      if (links_ != nullptr) links_->check();
    } catch (const std::exception&) {
      fail(std::current_exception());
    }
  }
}

void GpuWatchdog::check_deadlines(comm::Duration stalled) {
  const auto end_with = [&](const std::string& what, std::string_view look_at) {
    exit_suddenly(
        fail(std::make_exception_ptr(ops::GpuFault("{} for {:g}s (fault_tolerance.gpu_timeout); see {}", what,
                                                   std::chrono::duration<double>(timeout_).count(), look_at))));
  };
  // A rank whose own work hangs can be named, so it gets to speak before those that wait for it.
  const comm::Duration patience = timeout_ + timeout_ / 10 + kProgressDelay;
  if (comm::Duration(progress_.own_work_ms) > timeout_ || (hosts_ == nullptr && stalled > patience))
    end_with(fmt::format("GPU {} finished no work", gpu_), "nvidia-smi, and dmesg for an Xid error");
  // A collective may wait for as long as any rank is busy, as in a save or at the start.
  if (hosts_ != nullptr && stalled > patience && hosts_->time_without_progress() > patience)
    end_with("all ranks waited for each other", "nvidia-smi on every host, and NCCL_DEBUG=INFO for the network");
}

}  // namespace shardtune::launch
