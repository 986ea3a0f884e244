#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

namespace shardtune::quorum {

using Clock = std::chrono::steady_clock;
using Duration = std::chrono::milliseconds;

// A replica as a lighthouse knows it.
struct Member {
  bool operator==(const Member&) const = default;

  std::string id;  // New with each start.
  std::string address;
  std::string store_address;
  int64_t step = 0;
  uint64_t ranks = 0;
  bool shrink_only = false;  // Asks that no newcomer be let in.
  std::string data;          // JSON, which the lighthouse only passes on.
  int64_t commit_failures = 0;
};

struct Quorum {
  int64_t id = 0;
  std::vector<Member> members;  // In the order of their ids.
};

}  // namespace shardtune::quorum
