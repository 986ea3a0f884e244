#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <optional>
#include <thread>

#include "comm/meeting.h"
#include "comm/watched_group.h"

namespace shardtune::comm {

// Another rank had an error of its own, which a restart would only meet again.
class PeerFailed : public PeerLost {
 public:
  using PeerLost::PeerLost;
};

// Keeps a rank in touch with those that it has control connections to, on a thread of its own, so that no slow work is
// silence. The first silence, closed connection, loss or failure is the *verdict*, which each such thread passes on as
// it comes, and so reaches every rank in at most four hops. It abandons the rank's group, and ends the process if this
// object still exists some seconds later, as in the middle of a long step. So ranks end a run with a barrier.
class Heartbeat {
 public:
  // `group` must outlive this. Without a `longest_silence` it accuses nobody of that.
  Heartbeat(ControlLinks links, AbandonableGroup& group, std::optional<Duration> longest_silence);
  Heartbeat(const Heartbeat&) = delete;
  Heartbeat& operator=(const Heartbeat&) = delete;
  ~Heartbeat();

  // Make this rank's error the verdict, unless there is one, and wait briefly until the others have been sent it. They
  // throw PeerFailed for a failure, and PeerLost for a loss.
  void report_failure(const std::string& error);
  void report_loss(const std::string& cause);

  // For a rank that has lost a peer: waits briefly for a verdict, which says why, and throws it if there is one.
  void throw_any_verdict();

  // As in WatchedGroup.
  void report_progress() { has_progressed_ = true; }
  Duration time_without_progress() const { return without_progress_; }

 private:
  void run(const std::stop_token& stop);
  void report(Message::Kind kind, std::string_view what_happened);
  // These three need the mutex held.
  void listen(SilenceDetector& detector, Duration now);
  void send(const Message& message);
  void decide(const Message& verdict);

  AbandonableGroup& group_;
  Duration longest_silence_;
  Descriptor wake_up_;  // An eventfd.

  std::atomic<bool> has_progressed_ = false;  // Since this rank's last beat.
  std::atomic<Duration> without_progress_;

  std::mutex mutex_;
  std::condition_variable decided_;
  ControlLinks links_;
  std::exception_ptr verdict_;
  // The highest count heard, to which a rank with progress adds one. A flag would echo between ranks for ever.
  int32_t progress_ = 0;

  std::jthread thread_;
};

}  // namespace shardtune::comm
