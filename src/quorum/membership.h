#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "quorum/lighthouse_options.h"
#include "quorum/member.h"

namespace shardtune::quorum {

// Who is in the next quorum, by torchft's rules. Time and events go in, and nothing else has any effect.
class Membership {
 public:
  using Time = Clock::time_point;

  struct Record {
    Time last_heard;
    std::optional<Time> joined;  // When it asked for the next quorum, if it has.
    Member member;               // As of its last request.
  };

  struct Decision {
    bool ready = false;
    std::string reason;
  };

  explicit Membership(const MembershipRules& rules) : rules_(rules) {}

  void heard_from(const std::string& id, Time now);

  // A request for the next quorum, which is no sign of life in itself. It replaces an earlier one.
  void join(const Member& member, Time now);

  Decision decide(Time now) const;

  // Issues the next quorum if it is ready. Everyone must then join again, also those who were left out.
  std::optional<Quorum> advance(Time now);

  // Drops those who have long been silent, and have no request open.
  void forget_the_dead(Time now);

  bool is_alive(const Record& record, Time now) const { return now - record.last_heard < rules_.heartbeat_timeout; }
  bool was_in_last_quorum(const std::string& id) const;
  const std::map<std::string, Record>& records() const { return records_; }
  const Quorum& last_quorum() const { return last_; }  // Its id is 0 until there is one.
  const MembershipRules& rules() const { return rules_; }

 private:
  MembershipRules rules_;
  std::map<std::string, Record> records_;
  Quorum last_;
};

}  // namespace shardtune::quorum
