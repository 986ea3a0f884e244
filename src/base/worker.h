#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

namespace shardtune {

// Runs jobs on one thread of its own, in the order given. Once a job has thrown, the later ones are dropped and every
// wait throws its exception.
class Worker {
 public:
  // Stands for a job. The default one stands for nothing, and needs no waiting.
  using Ticket = uint64_t;

  // The thread starts with the first job, and first calls `prepare`.
  explicit Worker(std::function<void()> prepare = {}) : prepare_(std::move(prepare)) {}
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker() { stop(); }

  // Waits for the job under way, and drops the rest. Nothing may be submitted afterwards.
  void stop();

  Ticket submit(std::function<void()> job);

  // Returns when that job and all before it are done.
  void wait(Ticket ticket);
  void wait_for_all() { wait(submitted_); }

 private:
  void run();

  std::function<void()> prepare_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> jobs_;
  Ticket submitted_ = 0;
  Ticket done_ = 0;
  std::exception_ptr failure_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace shardtune
