#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "comm/address.h"
#include "launch/launch.h"

// Which hosts make the next *generation* of a run, which is one start of its ranks. Nothing here waits or touches a
// socket.
namespace shardtune::launch {

// One launcher. The same command, started again, is another.
struct Host {
  bool operator==(const Host&) const = default;
  std::string title() const;

  int index = 0;  // Its --node-rank.
  std::string name;
  std::string token;
  std::string address;  // Empty if it is the master address.
  int port = 0;
  int ranks = 1;
};

// The members of one generation.
struct Roll {
  bool is(const Roll& other) const;
  bool has(const Host& host) const;
  int ranks() const;
  int first_rank_of(const Host& host) const;

  int generation = 0;       // 0 before the first.
  std::vector<Host> hosts;  // By index. The first has rank 0.
  comm::Address meeting;    // Of the ranks. Its host is empty if it is the master address.
  int restarts = 0;         // Used up so far.
  std::string cause;        // Why the generation before ended.
  std::set<int> newcomers;  // The indices of those that were not in it.
  int ranks_before = 0;     // Of the last generation that was not refused.
};

// What a host says of itself.
struct Standing {
  enum class State : uint8_t {
    kRunning,
    // It waits for a generation, and says how its last one ended.
    kReady,
    kLostOwnRank,
    kLostPeer,
    kRefused,  // By an InputError, as when the run does not fit.
    // It is leaving.
    kFinished,
    kFailed,
    kMistaken,  // In its own input, before it could take part.
  };

  // Empty if it is not what this version writes.
  static std::optional<Standing> parse(const std::string& text);
  std::string to_text() const;

  bool waits() const { return state >= State::kReady && state <= State::kRefused; }

  Host host;
  State state = State::kReady;
  std::string error;
  Roll last;              // The last that it was part of.
  comm::Address meeting;  // Where the ranks would meet if it led.
  std::string flags;      // Those that all hosts must have in common.
};

// What the lowest of the hosts that reach each other knows.
struct Attendance {
  std::vector<const Standing*> present;  // By index, and so starting with its own.
  std::set<int> gone;                    // Absent hosts whose launchers have provably ended.
  bool is_settled = false;               // Nobody has come or left for a while.
  bool may_retry = false;                // Hosts that were refused may try again as they are.
};

struct Decision {
  enum class Kind : uint8_t {
    kWait,     // `text`, if there is anything to say yet, follows "waiting for".
    kRun,      // The hosts of `roll` start their ranks, or keep them.
    kRegroup,  // They end them at the end of a step.
    kFinish,
    kFail,    // `text` is a RunError,
    kRefuse,  // or an InputError.
  };

  static std::optional<Decision> parse(const std::string& text);
  std::string to_text() const;

  bool ends_run() const { return kind >= Kind::kFinish; }

  Kind kind = Kind::kWait;
  Roll roll;  // The newest.
  std::string text;
};

const Roll& newest_roll(const Attendance& attendance);

// The first generation has all hosts. For a later one, the members of the last that are not provably gone vote: it
// takes more than half of them, or half with the lowest. Of two sets that come from one generation, at most one can
// have that. A set that was left behind can win later, if it learns of deaths on the other side but cannot reach the
// rest.
Decision decide(const Attendance& attendance, const Seat& seat);

}  // namespace shardtune::launch
