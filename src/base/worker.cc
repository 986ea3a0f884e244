#include "base/worker.h"

#include "base/profile.h"

namespace shardtune {

void Worker::stop() {
  {
    const std::scoped_lock lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  if (thread_.joinable()) thread_.join();
}

Worker::Ticket Worker::submit(std::function<void()> job) {
  if (!thread_.joinable()) thread_ = std::thread([this] { run(); });
  {
    const std::scoped_lock lock(mutex_);
    jobs_.push_back(std::move(job));
  }
  changed_.notify_all();
  return ++submitted_;
}

void Worker::wait(Ticket ticket) {
  std::unique_lock lock(mutex_);
  const auto is_over = [&] { return failure_ || done_ >= ticket; };
  if (!is_over()) {
    const profile::Span span("wait", profile::Kind::kHandover);
    changed_.wait(lock, is_over);
  }
  if (failure_) std::rethrow_exception(failure_);
}

void Worker::run() {
  try {
    if (prepare_) prepare_();
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [&] { return stopping_ || !jobs_.empty(); });
      if (stopping_) return;
      const std::function<void()> job = std::move(jobs_.front());
      jobs_.pop_front();
      lock.unlock();
      job();
      lock.lock();
      ++done_;
      changed_.notify_all();
    }
  } catch (...) {
    const std::scoped_lock lock(mutex_);
    failure_ = std::current_exception();
    changed_.notify_all();
  }
}

}  // namespace shardtune
