// A thousand replicas under the real membership rules and plans, with numbers in the place of weights and sockets.
#include <algorithm>
#include <map>
#include <random>

#include "quorum/membership.h"
#include "quorum/pace.h"
#include "quorum/plan.h"
#include "support/support.h"

namespace shardtune::quorum {
namespace {

constexpr int kReplicas = 1000;
constexpr int64_t kSteps = 40;
constexpr Duration kTick{100};
constexpr MembershipRules kRules{.join_timeout = Duration(2000), .heartbeat_timeout = Duration(500)};

// Every attempt rounds differently.
struct Weights {
  bool operator==(const Weights&) const = default;

  int64_t updates = 0;
  uint64_t bits = 0;
};

struct Simulated {
  MemberStatus status;
  Weights weights;
  std::pair<State, Weights> checkpoint;
  double speed = 0;
  Share next_share;  // Which it begins before the quorum.
  int away_for = 0;  // Ticks, for which it is dead, frozen or cut off.
  bool asking = false;
};

class Simulation {
 public:
  explicit Simulation(uint64_t seed) : random_(seed), replicas_(kReplicas) {
    for (int i = 0; i < kReplicas; ++i) start(i, /*after_ticks=*/i % 100 == 0 ? below(100) : 0);
  }

  void run() {
    for (int tick = 0; !finished_ && !::testing::Test::HasFailure(); ++tick) {
      ASSERT_LT(tick, 3000) << "the job hangs";
      now_ += kTick;
      // In the end it is calm, so that all can finish together.
      const bool is_stormy = last_state_.step < kSteps;
      if (is_stormy && below(5) == 0) strike(below(kReplicas));
      if (is_stormy && below(60) == 0) lose_a_rack();
      const bool restarts = is_stormy && below(40) == 0;
      if (restarts) lighthouse_ = Membership(kRules);
      const int first_to_return = below(kReplicas);
      for (int i = 0; i < kReplicas; ++i) {
        if (restarts) replicas_[i].asking = false;
        // The first to reach a new lighthouse gets a quorum of its own.
        if (!restarts || i == first_to_return) live(replicas_[i]);
      }
      if (const std::optional<Quorum> quorum = lighthouse_.advance(now_)) play(*quorum);
    }
  }

  std::map<std::string, int> seen;

 private:
  int below(int limit) { return static_cast<int>(random_() % limit); }

  void start(int index, int after_ticks) {
    Simulated& replica = replicas_[index];
    const auto& [state, weights] = replica.checkpoint;
    replica.status = {.id = fmt::format("{:04}:{}", index, random_()),
                      .peer_servers = std::vector<comm::Address>(1 + below(4)),
                      .state = state,
                      .saved_step = state.step};
    replica.speed = 100.0 * (1 + below(8));
    replica.weights = weights;
    replica.away_for = after_ticks;
    replica.asking = false;
  }

  void strike(int index) {
    if (below(2) == 0) return start(index, 1 + below(20));
    replicas_[index].away_for = 1 + below(20);
    replicas_[index].asking = false;
  }

  void lose_a_rack() {
    for (int first = below(kReplicas - 600), i = below(600); i >= 0; --i) strike(first + i);
  }

  void live(Simulated& replica) {
    replica.away_for = std::max(replica.away_for - 1, 0);
    if (replica.away_for > 0) return;
    MemberStatus& status = replica.status;
    lighthouse_.heard_from(status.id, now_);
    if (std::exchange(replica.asking, true)) return;
    ++status.request_id;
    lighthouse_.join({.id = status.id}, now_);
  }

  Simulated& replica_of(const std::string& id) { return replicas_[std::stoi(id)]; }

  void play(const Quorum& quorum) {
    std::vector<MemberStatus> statuses;
    bool all_are_there = true;
    for (const Member& member : quorum.members) {
      const Simulated& replica = replica_of(member.id);
      EXPECT_TRUE(lighthouse_.is_alive(lighthouse_.records().at(member.id), now_));
      all_are_there = all_are_there && replica.asking && replica.status.id == member.id;
      statuses.push_back(replica.status);
    }
    for (Simulated& replica : replicas_) replica.asking = false;
    if (!all_are_there) return;

    const Plan plan = Plan::make(statuses, {.steps = kSteps});
    for (const int place : plan.reloaders) {
      Simulated& replica = replica_of(plan.members[place].id);
      std::tie(replica.status.state, replica.weights) = replica.checkpoint;
    }
    if (plan.task == Plan::Task::kWait) return;
    check_roles(plan);
    finished_ = plan.task == Plan::Task::kFinish && plan.members.size() == kReplicas;
    if (heal(plan) && plan.task == Plan::Task::kStep) take_step(plan);
  }

  void check_roles(const Plan& plan) {
    const Weights front = replica_of(plan.members[plan.holders.front()].id).weights;
    EXPECT_EQ(front.updates, plan.front.step) << "a step was lost or repeated";
    for (const int place : plan.holders) {
      EXPECT_EQ(replica_of(plan.members[place].id).weights, front) << "one state with two sets of weights";
    }
    for (const int place : plan.healers) {
      const MemberStatus& healer = plan.members[place];
      EXPECT_NE(replica_of(healer.id).weights, front) << "a healthy replica is told to heal";
      EXPECT_LE(healer.state.value_or(State()).step, plan.front.step);
      seen["heals at an equal step"] += healer.state && healer.state->step == plan.front.step ? 1 : 0;
    }
  }

  bool heal(const Plan& plan) {
    const bool breaks = !plan.healers.empty() && below(8) == 0;
    for (const int place : plan.healers) {
      Simulated& healer = replica_of(plan.members[place].id);
      healer.status.participants = {};
      healer.status.state = breaks ? std::nullopt : std::optional(plan.front);
      healer.weights = breaks ? Weights{-1} : replica_of(plan.members[plan.source_for(place, below(8))].id).weights;
      ++seen[breaks ? "half heals" : "heals"];
    }
    if (breaks) strike(std::stoi(plan.members[plan.holders.front()].id));
    return !breaks;
  }

  void take_step(const Plan& plan) {
    check_partition(plan);
    const bool splits = below(4) == 0;
    const int share_of_yes = below(3) == 0 ? 1 : below(100);
    const Weights next{plan.front.step + 1, random_()};
    const State state = plan.state_after(next.updates);
    last_commit_.clear();
    last_state_ = state;
    const std::vector<Pace> paces = paces_after(plan);
    const std::vector<int64_t> weights = weights_of(paces);
    for (int place = 0; place < std::ssize(plan.members); ++place) {
      Simulated& replica = replica_of(plan.members[place].id);
      last_commit_.push_back(replica.status.id);
      if (splits && below(100) >= share_of_yes) continue;
      replica.weights = next;
      replica.status.state = state;
      replica.status.participants = plan.everyone;
      replica.status.weight = paces[place].weight;
      replica.next_share = {place, weights};
      if (below(10) == 0) replica.checkpoint = {state, next};
      replica.status.saved_step = replica.checkpoint.first.step;
      // Those who commit may be the very ones who are then cut off.
      if (splits && share_of_yes == 1) replica.away_for = 7;
    }
    seen["split votes"] += splits ? 1 : 0;
  }

  // A replica knows its speed once it has been there for a while.
  std::vector<Pace> paces_after(const Plan& plan) {
    std::vector<Pace> paces;
    for (const MemberStatus& member : plan.members) {
      const double speed = member.request_id > 5 ? replica_of(member.id).speed : 0;
      paces.push_back({member.ranks(), member.weight, {speed, speed, speed}});
      seen["shares by speed"] += member.weight > 0 ? 1 : 0;
    }
    rebalance(paces);
    return paces;
  }

  void check_partition(const Plan& plan) {
    std::vector<int> times(plan.participants.size());
    for (int place = 0; place < std::ssize(plan.members); ++place) {
      const Share share = plan.share_of(place);
      if (share.count() == 0) continue;
      EXPECT_EQ(share.count(), std::ssize(times));
      EXPECT_EQ(plan.members[place].state, plan.front) << "a share is computed on other weights";
      ++times[share.index];
    }
    EXPECT_THAT(times, ::testing::AllOf(::testing::Not(::testing::IsEmpty()), ::testing::Each(1)));

    std::vector<std::string> still_there;
    for (const int place : plan.holders) {
      const MemberStatus& holder = plan.members[place];
      if (holder.participants.size > 0 && std::ranges::binary_search(last_commit_, holder.id))
        still_there.push_back(holder.id);
    }
    if (still_there != last_commit_ || still_there.empty() || plan.front != last_state_) return;
    EXPECT_EQ(plan.participants.size(), last_commit_.size()) << "a join has partitioned the samples again";
    for (const int place : plan.participants)
      EXPECT_TRUE(replica_of(plan.members[place].id).next_share == plan.share_of(place)) << "a share was begun in vain";
    seen["joins that discard nothing"] += plan.members.size() > last_commit_.size() ? 1 : 0;
  }

  std::mt19937_64 random_;
  std::vector<Simulated> replicas_;
  Membership lighthouse_{kRules};
  Membership::Time now_ = Membership::Time() + std::chrono::hours(1);
  std::vector<std::string> last_commit_;
  State last_state_;
  bool finished_ = false;
};

TEST(Simulation, AThousandReplicasEndWithOneStateInWhichEachStepWasMadeOnce) {
  std::map<std::string, int> seen;
  for (uint64_t seed = 0; seed < 4; ++seed) {
    SCOPED_TRACE(seed);
    Simulation simulation(seed);
    simulation.run();
    for (const auto& [what, times] : simulation.seen) seen[what] += times;
  }
  for (const char* what : {"heals", "half heals", "heals at an equal step", "split votes", "joins that discard nothing",
                           "shares by speed"})
    EXPECT_GT(seen[what], 0) << "the seeds give no " << what;
}

}  // namespace
}  // namespace shardtune::quorum
