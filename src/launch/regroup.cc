#include "launch/regroup.h"

#include <atomic>

#include "base/shared_memory.h"

namespace shardtune::launch {

struct RankRequests::Flags {
  std::atomic<bool> host_waits;
  std::atomic<bool> hands_over;
};

namespace {

std::weak_ptr<RankRequests::Flags[]> flags_of_launcher;

}  // namespace

bool host_waits() {
  const auto flags = flags_of_launcher.lock();
  return flags && flags[0].host_waits;
}

void ask_time_to_hand_over() {
  if (const auto flags = flags_of_launcher.lock()) flags[0].hands_over = true;
}

RankRequests::RankRequests() : flags_(share_with_children<Flags>(1)) { flags_of_launcher = flags_; }

void RankRequests::set_host_waits(bool waits) const { flags_[0].host_waits = waits; }

bool RankRequests::need_time_to_hand_over() const { return flags_[0].hands_over; }

}  // namespace shardtune::launch
