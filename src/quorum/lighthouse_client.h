#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "quorum/options.h"
#include "quorum/rpc.h"

namespace shardtune::quorum {

// A replica's calls to a lighthouse, ours or torchft's.
class LighthouseClient {
 public:
  // Sends heartbeats from now on, whenever `is_fit`.
  LighthouseClient(const ReplicaOptions& options, std::string id, std::function<bool()> is_fit);

  // Waits for as long as the lighthouse answers heartbeats. Returns the encoded quorum, or nothing if the call failed.
  // Throws InputError if the lighthouse will never take it.
  std::optional<std::string> ask(const Member& member, const std::stop_token& stop);

  bool answers() const { return answers_; }

 private:
  void beat(const std::stop_token& stop);

  const ReplicaOptions& options_;
  std::string id_;
  std::function<bool()> is_fit_;
  std::atomic<bool> answers_ = true;
  std::mutex mutex_;
  rpc::Channel channel_;
  std::stop_source request_;  // Of the call that waits for a quorum.
  std::jthread heart_;
};

}  // namespace shardtune::quorum
