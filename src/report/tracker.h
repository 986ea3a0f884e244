#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>

#include "report/curves.h"
#include "report/record.h"

namespace shardtune::report {

enum class Ending : uint8_t { kFinished, kStopped, kFailed };

// Once the run has ended, it waits this long for a tracker's next answer,
inline constexpr std::chrono::seconds kPatience{10};
// and this long for all of them.
inline constexpr std::chrono::seconds kLongestWait{60};

// How a tracker says that it is getting on: it is not to be given up on for so long from now.
using AllowTime = std::function<void(std::chrono::seconds)>;

// A service that keeps a record of a run. It lives in a process of its own, and so may block. An InputError from it
// names something that only the user can mend. After any other exception it is dropped, and a new one tries again.
class Tracker {
 public:
  virtual ~Tracker() = default;

  // Finds or begins the record, learns which steps it has, and gives it the settings. Returns where people can see it,
  // or nothing if the user has switched the tracker off. `record` outlives this object.
  virtual std::optional<std::string> open(Record& record, bool is_running) = 0;

  // Sends what the record lacks. The last call has the `ending`.
  virtual void send(const Curves& curves, std::optional<Ending> ending) = 0;
};

}  // namespace shardtune::report
