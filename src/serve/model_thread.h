#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "infer/json_request.h"
#include "serve/openai_answer.h"

namespace shardtune::serve {

// The thread that holds the model. Requests join its running batch between two passes, in the order of their arrival,
// and it never waits for a client to read.
class ModelThread {
 public:
  // Returns once the weights are read, or throws what that threw. `model` and `decoding` must outlive it.
  ModelThread(const infer::ModelInUse& model, const infer::Decoding& decoding, int64_t at_once);

  // Safe for several threads. The request ends, or never begins, once what is returned has been destroyed.
  NextEvent ask(Json request, Abandoned is_abandoned);

 private:
  class Job;

  void work(const infer::Responder& responder, const std::stop_token& stop);

  std::mutex mutex_;
  std::condition_variable_any arrived_;
  std::deque<std::shared_ptr<Job>> jobs_;
  std::jthread thread_;
};

}  // namespace shardtune::serve
