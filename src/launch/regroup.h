#pragma once

#include <memory>

#include "launch/stop_request.h"

// What ranks and their launcher ask of each other when the ranks are about to change.
namespace shardtune::launch {

// The ranks agreed to end after a step, so that a host that waits can be taken in. It uses up no restart.
class Regroup : public Stopped {
 public:
  using Stopped::Stopped;
};

// For a rank: whether its launcher knows of a host that waits. Launchers hear of one at different times.
bool host_waits();

// For a rank that has state to hand over when another is lost. Its launcher then waits for it to end by itself,
// rather than killing it as soon as the loss is known (comm/hand_over.h).
void ask_time_to_hand_over();

// The launcher's side of those, for the ranks that it forks while this lives.
class RankRequests {
 public:
  RankRequests();

  void set_host_waits(bool waits) const;
  bool need_time_to_hand_over() const;

  struct Flags;

 private:
  std::shared_ptr<Flags[]> flags_;
};

}  // namespace shardtune::launch
