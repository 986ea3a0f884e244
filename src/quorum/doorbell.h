#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <stop_token>

namespace shardtune::quorum {

// A count in shared memory, which one process raises and another waits for. It starts as zero bytes, and the one that
// waits writes nothing.
class Doorbell {
 public:
  void ring() {
    word_ += kRing;
    wake();
  }

  // There will be no more rings.
  void disconnect() {
    word_ |= kDisconnected;
    wake();
  }

  // Waits until `own` has not been rung more often than this. False if it is disconnected first, or after `stop`.
  bool await_answer_to(const Doorbell& own, const std::stop_token& stop) const {
    // Only a peer that has died or frozen leaves it to the stop to end the wait.
    static constexpr timespec kBetweenChecks{.tv_nsec = 25'000'000};
    while (!stop.stop_requested()) {
      const uint32_t word = word_;
      // The counts wrap around, and differ by one ring at most.
      if (((word + kRing) | kDisconnected) != (own.word_ | kDisconnected)) return true;
      if ((word & kDisconnected) != 0) break;
      syscall(SYS_futex, &word_, FUTEX_WAIT, word, &kBetweenChecks);
    }
    return false;
  }

 private:
  static constexpr uint32_t kDisconnected = 1;
  static constexpr uint32_t kRing = 2;

  // std::atomic's own waits work only within one process.
  void wake() { syscall(SYS_futex, &word_, FUTEX_WAKE, 1); }

  std::atomic<uint32_t> word_;
};

}  // namespace shardtune::quorum
