#include "comm/heartbeat.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <cerrno>
#include <cstring>

#include "base/sudden_exit.h"
#include "comm/hand_over.h"

namespace shardtune::comm {
namespace {

using Kind = Message::Kind;

constexpr Duration kLongestBetweenBeats{500};
// A lost beat or two, and the gap that a suspension counts for, must stay well below the limit.
constexpr int kFewestBeatsInLimit = 20;
// For a verdict to pass through rank 0 and come back.
constexpr Duration kRelayTime{1000};
// For the main thread to meet the verdict at a transfer, and unwind.
constexpr Duration kTimeToUnwind{5000};

}  // namespace

Heartbeat::Heartbeat(ControlLinks links, AbandonableGroup& group, std::optional<Duration> longest_silence)
    : group_(group),
      longest_silence_(longest_silence.value_or(Duration::max())),
      wake_up_(eventfd(0, EFD_CLOEXEC)),
      links_(std::move(links)) {
  if (!wake_up_.is_open()) throw RunError("cannot watch the other ranks: {}", std::strerror(errno));
  thread_ = std::jthread([this](const std::stop_token& stop) { run(stop); });
}

Heartbeat::~Heartbeat() {
  thread_.request_stop();
  eventfd_write(wake_up_.get(), 1);
}

void Heartbeat::run(const std::stop_token& stop) {
  const Duration interval = std::min(kLongestBetweenBeats, longest_silence_ / kFewestBeatsInLimit);
  std::map<int, std::string> peers = links_.hosts;
  peers.erase(group_.rank());
  SilenceDetector detector(peers, longest_silence_);
  AwakeClock clock(interval);
  Duration next_beat{};
  Duration progress_at{};
  std::optional<Duration> verdict_at;
  std::vector<pollfd> requests;
  do {
    std::unique_lock lock(mutex_);
    const Duration now = clock.read();
    const int32_t earlier_progress = progress_;
    listen(detector, now);
    if (now >= next_beat) {
      if (has_progressed_.exchange(false)) ++progress_;
      send({.kind = Kind::kBeat, .count = progress_});
      next_beat = now + interval;
    }
    if (progress_ != earlier_progress) progress_at = now;
    without_progress_ = now - progress_at;
    if (verdict_ && !verdict_at) verdict_at = now;
    if (verdict_at && now - *verdict_at >= HandOver::time_to_end(kTimeToUnwind)) exit_suddenly(verdict_);

    requests = {{.fd = wake_up_.get(), .events = POLLIN}};
    for (const auto& [peer, connection] : links_.connections) requests.push_back(connection->poll_request());
    lock.unlock();
    poll(requests.data(), requests.size(), static_cast<int>((next_beat - now).count()));
  } while (!stop.stop_requested());
}

void Heartbeat::listen(SilenceDetector& detector, Duration now) {
  for (const auto& [peer, connection] : links_.connections) {
    while (const std::optional<Message> message = connection->receive()) {
      detector.heard_from(peer, now);
      if (message->kind == Kind::kBeat) progress_ = std::max(progress_, message->count);
      if (message->kind == Kind::kLoss || message->kind == Kind::kFailure) decide(*message);
    }
  }
  // Only now, since a rank's last words say more than its going.
  for (const auto& [peer, connection] : links_.connections) {
    if (connection->is_open()) continue;
    decide({.kind = Kind::kLoss,
            .text = fmt::format("lost the connection to rank {} on {}; see its output for why it ended", peer,
                                links_.hosts.at(peer))});
  }
  if (const std::optional<std::string> silent = detector.accusation(now))
    decide({.kind = Kind::kLoss, .text = *silent});
}

void Heartbeat::send(const Message& message) {
  const ControlConnection::Frame frame = ControlConnection::frame(message);
  for (const auto& [peer, connection] : links_.connections) connection->send(frame);
}

void Heartbeat::decide(const Message& verdict) {
  if (verdict_) return;
  send(verdict);
  verdict_ = verdict.kind == Kind::kFailure ? std::make_exception_ptr(PeerFailed("{}", verdict.text))
                                            : std::make_exception_ptr(PeerLost("{}", verdict.text));
  group_.abandon(verdict.text);
  decided_.notify_all();
}

void Heartbeat::report_failure(const std::string& error) { report(Kind::kFailure, "failed: " + error); }

void Heartbeat::report_loss(const std::string& cause) { report(Kind::kLoss, "was lost: " + cause); }

void Heartbeat::report(Kind kind, std::string_view what_happened) {
  std::unique_lock lock(mutex_);
  const int rank = group_.rank();
  const Message news{.kind = kind, .text = fmt::format("rank {} on {} {}", rank, links_.hosts.at(rank), what_happened)};
  if (rank != 0 && !verdict_) {
    send(news);
    // Once this rank has gone its launcher kills the rest of its host's, and those that pass it on may be among them.
    decided_.wait_for(lock, kRelayTime, [&] { return verdict_ != nullptr; });
  }
  decide(news);
}

void Heartbeat::throw_any_verdict() {
  std::unique_lock lock(mutex_);
  if (decided_.wait_for(lock, kRelayTime, [&] { return verdict_ != nullptr; })) std::rethrow_exception(verdict_);
}

}  // namespace shardtune::comm
