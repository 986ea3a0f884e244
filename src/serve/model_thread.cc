#include "serve/model_thread.h"

#include <atomic>
#include <chrono>
#include <future>

#include "base/error.h"
#include "base/log.h"
#include "launch/process_limits.h"

namespace shardtune::serve {

// A request, and its events on their way from the model's thread to the client's.
class ModelThread::Job {
 public:
  explicit Job(Json request) : request_(std::move(request)) {}

  void run(const infer::Responder& respond) {
    try {
      if (!is_cancelled_)
        respond(request_, {[&](Json event) { add(std::move(event)); }, [&] { return is_cancelled_.load(); }});
    } catch (const InputError& error) {
      fail({Status::kBadInput, error.what(), request_.contains("prompts") ? "prompt" : "messages"});
    } catch (const std::exception& error) {
      log::warn("a request failed: {}", launch::explain(error));
      fail({Status::kFailure, launch::explain(error)});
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

ModelThread::ModelThread(const infer::ModelInUse& model, const infer::Decoding& decoding) {
  std::promise<void> promise;
  std::future<void> loading = promise.get_future();
  thread_ = std::jthread([this, &model, &decoding, loaded = std::move(promise)](const std::stop_token& stop) mutable {
    try {
      infer::with_responder(model, decoding, [&](const infer::Responder& respond) {
        loaded.set_value();
        while (const std::shared_ptr<Job> job = next_job(stop)) job->run(respond);
      });
    } catch (const std::exception&) {
      if (!stop.stop_requested()) loaded.set_exception(std::current_exception());
    }
  });
  loading.get();
}

std::shared_ptr<ModelThread::Job> ModelThread::next_job(const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  if (!arrived_.wait(lock, stop, [&] { return !jobs_.empty(); })) return nullptr;
  std::shared_ptr<Job> job = std::move(jobs_.front());
  jobs_.pop_front();
  return job;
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
