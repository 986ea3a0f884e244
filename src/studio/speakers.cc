#include "studio/speakers.h"

#include <algorithm>
#include <csignal>

#include "base/json.h"
#include "studio/fields.h"

namespace shardtune::studio {
namespace {

constexpr size_t kMostSpeakers = 2;
constexpr auto kPatienceForAnEnd = std::chrono::seconds(5);

}  // namespace

Speakers::Answer::~Answer() {
  if (has_begun_ && !has_ended_) {
    speaker_.process->send(SIGUSR1);
    const Clock::time_point deadline = Clock::now() + kPatienceForAnEnd;
    try {
      while (!has_ended_) next([&] { return Clock::now() > deadline; });
    } catch (const std::exception&) {
      has_begun_ = false;
    }
  }
  const std::scoped_lock lock(all_.mutex_);
  speaker_.is_busy = false;
  speaker_.last_used = Clock::now();
  if (!has_ended_) all_.speakers_.remove_if([&](const Speaker& one) { return &one == &speaker_; });
  all_.freed_.notify_all();
}

Json Speakers::Answer::next(const Abandoned& is_abandoned) {
  const std::optional<std::string> line = speaker_.process->read_line(is_abandoned);
  has_begun_ = line.has_value();
  if (!line) {
    speaker_.process->finish();
    throw Refusal(Status::kFailure, "the model's process ended without an answer; ask again");
  }
  Json event = Json::parse(*line);
  has_ended_ = event.contains("finish_reason") || event.contains("error");
  if (event.contains("error")) throw Refusal(Status::kBadInput, event.at("error").get<std::string>(), "messages");
  return event;
}

Speakers::Speaker* Speakers::free_speaker(const Words& model, const std::string& version) {
  speakers_.remove_if([&](const Speaker& one) {
    return !one.is_busy && (one.process->has_ended() || (one.model == model && one.version != version));
  });
  const auto same = std::ranges::find(speakers_, model, &Speaker::model);
  if (same != speakers_.end()) return same->is_busy ? nullptr : &*same;
  if (speakers_.size() == kMostSpeakers) {
    const auto oldest = std::ranges::min_element(
        speakers_, {}, [](const Speaker& one) { return std::pair(one.is_busy, one.last_used); });
    if (oldest->is_busy) return nullptr;
    speakers_.erase(oldest);
  }
  Words arguments = {"chat", "--json"};
  arguments.insert(arguments.end(), model.begin(), model.end());
  // Threads that spin while they wait would starve those of the other speaker, or of a run.
  return &speakers_.emplace_back(model, version, program_.open(arguments, {"OMP_WAIT_POLICY=PASSIVE"}));
}

std::unique_ptr<Speakers::Answer> Speakers::ask(const Words& model, const std::string& version, const Json& request,
                                                const Abandoned& is_abandoned) {
  std::unique_lock lock(mutex_);
  Speaker* speaker = free_speaker(model, version);
  for (; speaker == nullptr; speaker = free_speaker(model, version)) {
    freed_.wait_for(lock, std::chrono::milliseconds(200));
    if (is_abandoned()) throw Refusal(Status::kBadInput, "the request was given up");
  }
  speaker->is_busy = true;
  lock.unlock();
  auto answer = std::make_unique<Answer>(*this, *speaker);
  speaker->process->write(to_text(request) + "\n");
  return answer;
}

void Speakers::dismiss_idle(std::chrono::seconds idle) {
  const std::scoped_lock lock(mutex_);
  speakers_.remove_if([&](const Speaker& one) { return !one.is_busy && Clock::now() - one.last_used >= idle; });
}

}  // namespace shardtune::studio
