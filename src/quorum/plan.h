#pragma once

#include <map>
#include <string>
#include <vector>

#include "quorum/member_status.h"
#include "quorum/share.h"

namespace shardtune::quorum {

struct PlanRules {
  int64_t steps = 0;
  int64_t min_replicas = 1;
  // For LocalSGD and DiLoCo. Healing comes before the work, so nobody need add zeros. The shares decide the result, and
  // so are even.
  bool trains_apart = false;
};

// What the members of a quorum do next. Each works it out for itself, and all get the same.
struct Plan {
  enum class Task : uint8_t {
    kWait,    // Ask again, for `obstacle`. Those in `reloaders` first go back to their own checkpoints.
    kStep,    // Heal, and then make the step after the front.
    kHeal,    // Only heal, as the front is the last step.
    kFinish,  // All hold the last step.
  };

  // `statuses` are in the order of their ids.
  static Plan make(std::vector<MemberStatus> statuses, const PlanRules& rules);

  int place_of(const std::string& id) const;  // In `members`, or -1.

  Share share_of(int place) const;

  // Each rank of a healer reads from another holder, which spreads the load.
  int source_for(int healer, int rank) const;

  // The state that this attempt leaves if it commits at `step`.
  State state_after(int64_t step) const;

  Task task = Task::kWait;
  std::string obstacle;
  std::map<std::string, std::string> refusals;  // By id, how the job differs from those that do not belong to it.
  std::vector<MemberStatus> members;            // All the rest. The lists below are of places in this one.

  State front;  // The highest step, then the lineage with the most holders, then the lowest lineage.
  std::vector<int> holders;
  std::vector<int> healers;
  std::vector<int> reloaders;
  std::vector<int> participants;  // Each computes a share of the samples. The other members add zeros.
  std::vector<int64_t> weights;   // Of the participants' shares.

  Team participant_team;
  Team everyone;
  Team link;  // Theirs if all still have it, or else a name that none has had.
};

}  // namespace shardtune::quorum
