#pragma once

#include <functional>
#include <memory>
#include <optional>

#include "launch/host_tree.h"
#include "launch/life_locks.h"

namespace shardtune::launch {

// One launcher's part in deciding which hosts make each generation, as torchrun's agents do in their rendezvous. It
// lasts for the whole run, and has no thread: the launcher calls it while it waits, for hosts or for its ranks.
class RollCall {
 public:
  struct Options {
    comm::Duration give_up = std::chrono::minutes(10);
    // The file for LifeLocks, once the run has a folder that this host can see.
    std::function<std::optional<fs::path>()> lock_file = [] { return std::nullopt; };
    // Whether the run's folder shows that it has finished.
    std::function<bool()> has_finished = [] { return false; };
  };

  // For a launch with a seat. Throws InputError, or RunError if it cannot listen.
  RollCall(const Launch& launch, Options options);

  // Says how this host's last generation ended, waits for its next, and gives `launch` its place in that. False if the
  // run has finished without this host. Throws RunError when it gives up, Interrupted, or what has ended the run.
  bool attend(Launch& launch, Standing::State state, const std::string& error);

  // The last that this host was part of.
  const Roll& roll() const { return own_.last; }

  // To be called often while the ranks run. Returns whether they should end, so that a host can be taken in.
  bool tend();

  // Tells hosts that wait that the run is over.
  void leave(Standing::State state, const std::string& error);

  // In place of all that: tells the others of a mistake in this host's input, unless their run has begun.
  void tell_of_mistake(const std::string& error);

  // For a forked process, which must not keep the sockets and the lock.
  void close_in_child();

 private:
  comm::Descriptor listen_at_free_port(int& port) const;
  void stand(Standing::State state, const std::string& error);
  void take_turn(comm::Duration longest_wait);
  void call_roll();
  void adopt(Decision decision);
  void take_place(Launch& launch, comm::Descriptor listener);
  void keep_waiting(comm::Duration since);
  void announce_once(const std::string& text);
  void tell_latecomers();

  Seat seat_;
  comm::Rendezvous master_;
  Options options_;
  comm::Duration longest_silence_;
  std::string chosen_address_;  // Of GLOO_SOCKET_IFNAME.
  Standing own_;
  HostLink::Words own_words_;
  std::unique_ptr<HostTree> tree_;  // Null in a rank.
  LifeLocks locks_;
  Decision decision_;
  HostLink::Words decision_words_;
  std::vector<std::string> present_;  // Tokens, as the caller last saw them.
  std::set<int> sought_;              // Members that it misses.
  std::set<int> gone_;                // Those of them that have ended.
  std::set<int> have_come_;
  std::string announced_;

  comm::AwakeClock clock_;
  comm::Duration now_{};
  comm::Duration changed_at_{};  // When `present_` or `gone_` did.
  comm::Duration looked_at_{};   // At the run's folder.
  comm::Duration waited_{};      // In vain, since the last generation that was not refused.
  comm::Duration retry_after_{};
};

}  // namespace shardtune::launch
