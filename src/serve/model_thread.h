#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "infer/json_request.h"
#include "serve/openai_answer.h"

namespace shardtune::serve {

// The thread that holds the model. It takes requests one at a time, in the order of their arrival, and never waits for
// a client to read.
class ModelThread {
 public:
  // Returns once the weights are read, or throws what that threw. Both arguments must outlive it.
  ModelThread(const infer::ModelInUse& model, const infer::Decoding& decoding);

  // Safe for several threads. The request ends, or never begins, once what is returned has been destroyed.
  NextEvent ask(Json request, Abandoned is_abandoned);

 private:
  class Job;

  std::shared_ptr<Job> next_job(const std::stop_token& stop);  // Null once it is to stop.

  std::mutex mutex_;
  std::condition_variable_any arrived_;
  std::deque<std::shared_ptr<Job>> jobs_;
  std::jthread thread_;
};

}  // namespace shardtune::serve
