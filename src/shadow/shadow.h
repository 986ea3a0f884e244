#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <thread>

#include "base/worker.h"
#include "comm/watched_group.h"
#include "shadow/keeper_links.h"
#include "shadow/rank_state.h"

namespace shardtune::shadow {

struct ShadowOptions {
  KeeperAddress keeper;
  std::function<std::string()> own_address;  // At which other hosts reach this one.
  fs::path folder;                           // If the shadows are on disk.
  std::string run;                           // The fingerprint.
  optim::OptimizerOptions optimizer;
  bool portable = false;  // Which kernels make the updates. A GPU's round as the tuned ones do.
};

// A rank's side of its shadow. Every rank makes the same calls, in the order in which they are declared.
//
// A keeper has a step's whole gradient before any rank commits the step, and a rank's record of the commit before that
// rank logs it. So once a step is committed anywhere, every copy has it or can be rolled forward to it.
//
// A keeper that is lost costs no step: the ranks seed the one that takes its place after their next commit.
class Shadow {
 public:
  // The keepers drop all but the `recovery`, if there is one. `watched` is the ranks' group, unless there is only one.
  Shadow(ShadowOptions options, const std::optional<Recovery>& recovery, const shard::ShardedStore& store,
         const ops::Kernels& kernels, comm::Group& group, comm::WatchedGroup* watched);
  Shadow(const Shadow&) = delete;
  Shadow& operator=(const Shadow&) = delete;
  ~Shadow();

  bool spans_hosts() const { return links_->greeting().keepers.size() > 1; }
  bool has_given_up() const { return has_given_up_; }  // On keepers that fail again and again.

  // The StateReader of the recovery. Throws PeerLost if a keeper has gone since the survey.
  void read(const shard::StateRange& range, const ops::Matrix& values);

  // Once the store has the state after `step`, either sends the keepers what they lack of it, or has them drop all.
  void seed(int64_t step);
  void dismiss();

  // Takes the place of ShardedStore's GradientListener, and may outlive this object.
  shard::GradientListener gradient_listener();

  // After a step's last pass and before its norm: waits until the keeper has the whole gradient.
  void finish_gradient();

  // After the norm: waits until that is so for all ranks.
  void await_other_gradients();

  // Calls `apply`, which must make this very `update`. The record then goes to the keeper, with the step's `line` of
  // metrics.jsonl.
  void commit(const optim::Update& update, std::string line, const std::function<void()>& apply);

  // For a rank that is about to end: gives its own host's keeper what that lacks of the rank's state, since the
  // shadow's host may not be there for the restart. The store is of no use afterwards. A thread does this by itself as
  // soon as a rank is lost.
  void hand_over();

  // For fault injection. Any thread may call it.
  void kill_own_keeper() const;

 private:
  struct Sender;

  void connect(const std::optional<Commit>& adopted);
  void seed_keepers();
  void seed_anew(const std::string& cause);
  void prepare(Channel& channel, bool may_move) const;
  bool send_missing(Channel& channel, Staging& staging, bool gives_up) const;
  void send_gradient(size_t shard, const ops::Mark& mark);
  void with_shadow(const std::function<void(Channel&)>& work);
  std::string first_failure();

  ShadowOptions options_;
  comm::Group& group_;
  RankState state_;
  std::vector<Source> sources_;  // The nearest first.
  Staging staging_;
  Staging staging_to_hand_over_;
  std::unique_ptr<KeeperLinks> links_;
  std::atomic<pid_t> own_keeper_ = 0;
  std::string failure_;          // Why this rank has no shadow now.
  std::string failure_in_step_;  // The same for any rank, before the commit.
  int losses_in_a_row_ = 0;
  bool has_given_up_ = false;
  std::atomic<bool> is_ending_ = false;

  // What a hand-over needs. The store does not change while the mutex is held.
  std::mutex mutex_;
  Commit current_;
  Version next_;
  int64_t epoch_ = 0;
  bool is_alone_ = true;
  bool has_state_ = false;     // That of `current_`,
  bool has_gradient_ = false;  // and that which leads to `next_`.

  std::shared_ptr<Sender> sender_;
  std::jthread watcher_;
};

}  // namespace shardtune::shadow
