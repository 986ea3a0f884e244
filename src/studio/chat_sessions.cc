#include "studio/chat_sessions.h"

#include <algorithm>
#include <csignal>

#include "base/json.h"
#include "studio/http.h"

namespace shardtune::studio {
namespace {

constexpr size_t kMostSessions = 2;
constexpr auto kPatienceForAnEnd = std::chrono::seconds(5);

}  // namespace

ChatSessions::Answer::~Answer() {
  if (has_begun_ && !has_ended_) {
    session_.process->send(SIGUSR1);
    const Clock::time_point deadline = Clock::now() + kPatienceForAnEnd;
    try {
      while (!has_ended_) next([&] { return Clock::now() > deadline; });
    } catch (const std::exception&) {
      has_begun_ = false;
    }
  }
  const std::scoped_lock lock(all_.mutex_);
  session_.is_busy = false;
  session_.last_used = Clock::now();
  if (!has_ended_) all_.sessions_.remove_if([&](const Session& one) { return &one == &session_; });
  all_.freed_.notify_all();
}

Json ChatSessions::Answer::next(const Abandoned& is_abandoned) {
  const std::optional<std::string> line = session_.process->read_line(is_abandoned);
  has_begun_ = line.has_value();
  if (!line) {
    session_.process->finish();
    throw Refusal(Status::kFailure, "the model's process ended without an answer; ask again");
  }
  Json event = Json::parse(*line);
  has_ended_ = (event.contains("finish_reason") && !event.contains("more")) || event.contains("error");
  if (event.contains("error")) throw Refusal(Status::kBadInput, event.at("error").get<std::string>(), "messages");
  return event;
}

ChatSessions::Session* ChatSessions::free_session(const Words& model, const std::string& version) {
  sessions_.remove_if([&](const Session& one) {
    return !one.is_busy && (one.process->has_ended() || (one.model == model && one.version != version));
  });
  const auto same = std::ranges::find(sessions_, model, &Session::model);
  if (same != sessions_.end()) return same->is_busy ? nullptr : &*same;
  if (sessions_.size() == kMostSessions) {
    const auto oldest = std::ranges::min_element(
        sessions_, {}, [](const Session& one) { return std::pair(one.is_busy, one.last_used); });
    if (oldest->is_busy) return nullptr;
    sessions_.erase(oldest);
  }
  Words arguments = {"chat", "--json"};
  arguments.insert(arguments.end(), model.begin(), model.end());
  // Threads that spin while they wait would starve those of the other session, or of a run.
  return &sessions_.emplace_back(model, version, program_.open(arguments, {"OMP_WAIT_POLICY=PASSIVE"}));
}

std::unique_ptr<ChatSessions::Answer> ChatSessions::ask(const Words& model, const std::string& version,
                                                        const Json& request, const Abandoned& is_abandoned) {
  std::unique_lock lock(mutex_);
  Session* session = free_session(model, version);
  for (; session == nullptr; session = free_session(model, version)) {
    freed_.wait_for(lock, std::chrono::milliseconds(200));
    if (is_abandoned()) throw Refusal(Status::kBadInput, "the request was given up");
  }
  session->is_busy = true;
  lock.unlock();
  auto answer = std::make_unique<Answer>(*this, *session);
  session->process->write(to_text(request) + "\n");
  return answer;
}

void ChatSessions::dismiss_idle(std::chrono::seconds idle) {
  const std::scoped_lock lock(mutex_);
  sessions_.remove_if([&](const Session& one) { return !one.is_busy && Clock::now() - one.last_used >= idle; });
}

}  // namespace shardtune::studio
