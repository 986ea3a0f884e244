#pragma once

#include <functional>
#include <map>

#include "shadow/survey.h"

namespace shardtune::shadow {

// One generation's connections from a rank to the keepers of all hosts.
class KeeperLinks {
 public:
  // Every rank calls it. The keepers then hold only the `adopted` state, if there is one. `own_address` is asked for
  // only if there are several, and is where other hosts reach this one.
  KeeperLinks(const KeeperAddress& address, const std::function<std::string()>& own_address, const Schema& schema,
              const std::optional<Commit>& adopted, comm::Group& group, const std::atomic<bool>& is_cancelled);

  uint64_t generation() const { return generation_; }
  int64_t epoch() const { return epoch_; }
  const Greeting& greeting() const { return greeting_; }

  // All three throw ChannelLost. A rank's shadow is with the next host's keeper, or on one host with its own.
  Channel& to(const std::string& keeper);
  Channel& to_own() { return to(greeting_.keeper); }
  Channel& to_shadow();

 private:
  struct Contact {
    comm::Address address;
    std::string token;
  };

  Json adopt(const std::function<std::string()>& own_address, const Schema& schema,
             const std::optional<Commit>& adopted);

  int rank_;
  Patience patience_;
  uint64_t generation_;
  Greeting greeting_;
  int64_t epoch_;
  std::map<std::string, Contact> contacts_;  // By keeper, like the next.
  std::map<std::string, Channel> channels_;
};

}  // namespace shardtune::shadow
