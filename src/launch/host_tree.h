#pragma once

#include <list>
#include <map>
#include <memory>
#include <set>

#include "launch/host_link.h"
#include "launch/roll.h"

namespace shardtune::launch {

// A launcher's links to the others. Each keeps dialling the lower hosts that it knows of, and stays with the lowest
// that answers. Hosts that reach each other thus gather around the lowest of them, the *caller*, whoever is lost or
// returns. Nothing here blocks, but for looking up the master address.
class HostTree {
 public:
  using Duration = comm::Duration;

  // `listener` is at `port`. Host 0 is at `master`.
  HostTree(comm::Credentials credentials, comm::Descriptor listener, int port, comm::Address master,
           Duration longest_silence);
  HostTree(const HostTree&) = delete;
  HostTree& operator=(const HostTree&) = delete;

  // Takes the hosts' addresses from a roll that is newer than the last.
  void learn(const Roll& roll);

  void await_news(Duration longest) const;

  // Accepts, dials, receives and tells the caller of `own`. It also dials the hosts in `sought`, to see if they are
  // gone.
  void work(const Standing& own, const HostLink::Words& own_words, const std::set<int>& sought, Duration now);

  bool is_caller() const { return !caller_; }

  // For any other host: what its caller has said last, which at first is to wait.
  const Decision& word_of_caller() const { return word_; }

  // Why the first host does not have this one, if it has said so.
  const std::string& objection() const { return objection_; }

  // For the caller: one standing for each host, by index. They last until the next `work`.
  std::vector<const Standing*> standings(const Standing& own);
  void tell_followers(const HostLink::Words& words);

  // Of a host that is lower or sought.
  bool answers(int index) const;
  bool is_gone(int index) const { return dials_.contains(index) && dials_.at(index).found_nobody; }

 private:
  struct Dial {
    std::unique_ptr<HostLink> link;
    Duration due_at{};
    bool found_nobody = false;
  };
  struct Follower {
    HostLink link;
    std::unique_ptr<Standing> standing;  // Null until it has said one.
  };

  int64_t room_for_strangers() const;
  void hear_followers(const Standing& own, Duration now);
  void keep_dialling(int index, Duration now, Duration pause);

  comm::Credentials credentials_;
  comm::Descriptor listener_;
  int port_;
  Duration longest_silence_;
  int generation_ = 0;
  std::map<int, comm::Address> addresses_;
  std::map<int, Dial> dials_;
  std::list<Follower> followers_;  // Oldest first.
  std::optional<int> caller_;
  Decision word_;
  std::string objection_;
  std::set<std::string> warnings_;
};

}  // namespace shardtune::launch
