#pragma once

#include <future>
#include <limits>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "base/json_fwd.h"
#include "base/worker.h"
#include "optim/outer_step.h"
#include "quorum/fault_injector.h"
#include "quorum/pace.h"
#include "quorum/quorum_client.h"
#include "quorum/reduction.h"
#include "quorum/share.h"
#include "step/stepper.h"

// Fault tolerance across replicas, after torchft. For each step a replica asks a lighthouse for a quorum, heals from a
// peer if it is behind, all-reduces its gradients with the other members, and commits only if all of them vote to.
//
//   lighthouse, membership      the server that forms quorums
//   quorum_client, plan         asking for a quorum, and what its members then do
//   share, pace                 which samples each computes
//   peer_server, link           connections between replicas, and noticing their loss
//   shard_map, routing          which ranks hold the same elements
//   reduction, transfers        summing gradients, and healing
namespace shardtune::quorum {

// The replica has waited for longer than `give_up`, or cannot reach the others. Thrown on every rank.
class GaveUp : public RunError {
 public:
  using RunError::RunError;
};

// What a replica needs from the run around it. Every rank makes the same calls.
class Host {
 public:
  virtual ~Host() = default;

  virtual std::vector<unit::Sample> samples_of(int64_t step) const = 0;
  virtual void stop_if_asked() = 0;

  // A step that begins a round of sampling has its samples only once every participant has sampled its share of the
  // prompts, and the host has accepted all the shares. That may change the state.
  virtual bool begins_round(int64_t step) const = 0;
  virtual std::string sample(int64_t step, const Share& share) = 0;
  virtual void accept(int64_t step, std::span<const std::string> shares) = 0;

  virtual int64_t newest_checkpoint() const = 0;  // Its step, or 0.
  virtual State load_newest_checkpoint() = 0;
  virtual void finish_checkpoint() = 0;  // Comes before any change to the state.

  virtual void healed_to(const State& state) = 0;
  virtual void record(const char* event, int64_t step, const Json& details) = 0;
};

// One rank's part of the model, and how it is trained.
struct Trainee {
  step::Stepper& stepper;
  shard::ShardedStore& store;
  ops::Kernels& kernels;
  optim::OptimizerOptions optimizer;
  ops::DType reduce_type = ops::DType::kF32;
};

// Steps that an attempt has committed: one, or those of an interval of LocalSGD or DiLoCo.
struct Commit {
  std::vector<step::Totals> steps;  // Summed over the replicas.
  std::string lineage;
  int64_t replicas = 0;
  int64_t attempts = 0;  // How often this replica began to compute them.
  std::optional<objective::Figures> figures;
};

// One rank of a replica, from its first request for a quorum until it leaves the job. All ranks make the same calls.
class Replica {
 public:
  Replica(ReplicaOptions options, const Trainee& trainee, comm::Group& ranks, Host& host, FaultInjector& faults,
          State state);
  ~Replica() { leaving_.request_stop(); }

  // Takes part in one quorum: heals if need be, computes, reduces, votes and updates. Commits nothing if a member is
  // lost on the way. Throws GaveUp, or InputError if the job is not this replica's.
  Commit attempt();

  // Whether it holds the last step, and no other replica is known to need it.
  bool has_finished() const { return finished_; }

  // Undoes what is not committed, and returns the state that the store then holds. None while it is half healed.
  std::optional<State> settle();

 private:
  struct Computed {
    Share share;
    step::Totals totals;
    Clock::duration time;
  };

  // A member's vote for one step.
  struct Vote {
    step::Totals totals;
    Pace pace;
  };

  // Attempts in a row with the same members.
  struct Failing {
    Team team;
    Clock::time_point since;
    int times = 0;
  };

  void ask();
  bool await_round();
  void record_members(const Plan& plan);
  Commit play(const Round& round);
  void recover(const std::string& reason);
  bool holds_up_the_job(const Plan& plan);

  void serve(const Round& round);
  void heal(const Round& round);

  void begin_early(const Share& share);
  void share_completions(const Round& round, const Share& share);
  void compute(const Share& share);
  step::Totals compute_share(const Share& share, std::span<const unit::Sample> samples,
                             const step::Stepper::PassListener& between_passes);
  bool is_pointless(const Share& share) const;
  std::vector<step::Totals> take_step(const Round& round);
  Pace measure_pace(const Computed& computed);
  void record_share(const Computed& computed, int64_t step);
  std::vector<step::Totals> take_interval(const Round& round);
  void reduce(const Round& round, float scale);
  std::vector<step::Totals> vote(const Round& round, const std::vector<Vote>& ballot, std::vector<Pace>& paces);
  step::Totals add_up(const std::vector<step::Totals>& parts, int64_t step) const;

  void together(const Round& round, const std::function<void()>& action, bool needs_link = true);
  bool anyone(bool mine);
  void inject_faults(FaultInjector::Phase phase, const Round& round);
  double rate_of(int64_t step) const;

  ReplicaOptions options_;
  Trainee trainee_;
  comm::Group& ranks_;
  Host& host_;
  FaultInjector& faults_;
  optim::OuterStep outer_step_;
  std::unique_ptr<ops::Kernels> worker_kernels_;

  std::optional<State> state_;
  bool established_ = false;
  int64_t eldest_started_ms_ = std::numeric_limits<int64_t>::max();  // Of all with whom it has committed a step.
  bool finished_ = false;
  bool within_interval_ = false;
  Team participants_;
  Share next_share_;                            // As it was agreed with the last commit.
  bool begins_early_ = false;                   // That share, while the quorum is on its way.
  std::optional<objective::Figures> figures_;   // Of the step under way, over all members.
  std::optional<Computed> computed_;            // What the store's gradients are, until a reduction changes them.
  std::map<std::string, std::string> members_;  // Names by id.
  std::set<std::string> refused_;
  Failing failing_;

  Speedometer speedometer_;
  Clock::time_point measured_at_ = Clock::now();
  int64_t weight_ = 0;
  Share recorded_share_;

  // Since the last commit.
  int64_t attempts_ = 0;
  int64_t failures_ = 0;
  std::string last_failure_;
  Clock::duration waited_{};

  QuorumClient quorum_client_;
  std::stop_source leaving_;
  bool asking_ = false;
  std::shared_future<Round> round_;
  std::shared_future<void> serving_;
  Reduction reduction_;
  Worker worker_{ops::run_kernels_on_this_thread_only};
};

}  // namespace shardtune::quorum
