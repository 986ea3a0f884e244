#include "serve/model_thread.h"

#include <atomic>
#include <chrono>
#include <future>

#include "base/error.h"
#include "base/log.h"
#include "launch/process_limits.h"

namespace shardtune::serve {

// A request, and its events on their way from the model's thread to the client's.
class ModelThread::Job : public std::enable_shared_from_this<Job> {
 public:
  explicit Job(Json request) : request_(std::move(request)) {}

  void start(const infer::Responder& responder) {
    if (is_cancelled_) return;
    const std::shared_ptr<Job> job = shared_from_this();
    try {
      responder.start(request_,
                      {[job](Json event) { job->add(std::move(event)); }, [job] { return job->is_cancelled_.load(); },
                       [job](const std::exception_ptr& error) { job->fail(job->refusal_for(error)); }});
    } catch (const std::exception&) {
      fail(refusal_for(std::current_exception()));
    }
  }

  Json next(const Abandoned& is_abandoned) {
    constexpr auto kPollInterval = std::chrono::milliseconds(100);
    while (!is_abandoned()) {
      std::unique_lock lock(mutex_);
      if (!changed_.wait_for(lock, kPollInterval, [&] { return !events_.empty() || failure_; })) continue;
      if (events_.empty()) std::rethrow_exception(failure_);
      Json event = std::move(events_.front());
      events_.pop_front();
      return event;
    }
    throw Refusal(Status::kBadInput, "the request was given up");
  }

  void cancel() { is_cancelled_ = true; }

 private:
  void add(Json event) {
    const std::scoped_lock lock(mutex_);
    events_.push_back(std::move(event));
    changed_.notify_one();
  }

  Refusal refusal_for(const std::exception_ptr& failure) const {
    try {
      std::rethrow_exception(failure);
    } catch (const InputError& error) {
      return {Status::kBadInput, error.what(), request_.contains("prompts") ? "prompt" : "messages"};
    } catch (const std::exception& error) {
      log::warn("a request failed: {}", launch::explain(error));
      return {Status::kFailure, launch::explain(error)};
    }
  }

  void fail(const Refusal& refusal) {
    const std::scoped_lock lock(mutex_);
    failure_ = std::make_exception_ptr(refusal);
    changed_.notify_one();
  }

  const Json request_;
  std::atomic<bool> is_cancelled_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Json> events_;
  std::exception_ptr failure_;
};

ModelThread::ModelThread(const infer::ModelInUse& model, const infer::Decoding& decoding, int64_t at_once) {
  std::promise<void> promise;
  std::future<void> loading = promise.get_future();
  thread_ = std::jthread(
      [this, &model, &decoding, at_once, loaded = std::move(promise)](const std::stop_token& stop) mutable {
        try {
          infer::with_responder(model, decoding, at_once, [&](const infer::Responder& responder) {
            loaded.set_value();
            work(responder, stop);
          });
        } catch (const std::exception&) {
          if (!stop.stop_requested()) loaded.set_exception(std::current_exception());
        }
      });
  loading.get();
}

void ModelThread::work(const infer::Responder& responder, const std::stop_token& stop) {
  for (bool is_busy = false; !stop.stop_requested(); is_busy = responder.advance()) {
    std::unique_lock lock(mutex_);
    arrived_.wait(lock, stop, [&] { return is_busy || !jobs_.empty(); });
    const std::deque<std::shared_ptr<Job>> arrivals = std::exchange(jobs_, {});
    lock.unlock();
    for (const std::shared_ptr<Job>& job : arrivals) job->start(responder);
  }
}

NextEvent ModelThread::ask(Json request, Abandoned is_abandoned) {
  const auto job = std::make_shared<Job>(std::move(request));
  // The client's hold on the job, whose last copy cancels it.
  const std::shared_ptr<Job> held(job.get(), [job](Job* /*same*/) { job->cancel(); });
  const std::scoped_lock lock(mutex_);
  jobs_.push_back(job);
  arrived_.notify_one();
  return [held, is_abandoned = std::move(is_abandoned)] { return held->next(is_abandoned); };
}

}  // namespace shardtune::serve
