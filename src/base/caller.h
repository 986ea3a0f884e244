#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/json_fwd.h"

// The program that started this one and takes part in its work, as the Python package does. It leaves a stream socket
// open and describes itself in SHARDTUNE_CALLER:
//
//   {"socket": 5, "watches": true, "metrics": [{"name": "wer", "greater_is_better": false}], "rewards": ["f"]}
//
// Rank 0 then writes a request on a line, and waits for a line with the same "id":
//
//   {"id": …, "kind": "step" or "validation", "metrics": {…}}                   {"id": …, "end": false}
//   {"id": …, "kind": "score", "samples": [{"prompt", "expected", "answer"}]}   {"id": …, "scores": {"wer": 0.5}}
//   {"id": …, "kind": "reward", …}, as python/shardtune/_reward_calls.py describes
//
// A score may also be a list, with a number for each sample. Closing the socket has the effect of SIGTERM. Both sides
// skip a line that is not whole, which a rank that was killed leaves behind. An empty line withdraws a request.
namespace shardtune {

class Caller {
 public:
  struct Metric {
    std::string name;
    bool greater_is_better = true;
  };

  // Without the variable, it neither watches nor has metrics. Throws InputError.
  static const Caller& get();

  // Has this process get SIGTERM when the caller dies, if there is one.
  static void end_with_it();

  // Whether it wants each step and validation.
  bool watches() const { return watches_; }

  // Those that it computes from a validation's answers.
  const std::vector<Metric>& metrics() const { return metrics_; }

  // The names of its reward functions.
  const std::vector<std::string>& rewards() const { return rewards_; }

  // Threads take turns. Returns nothing if the caller has left, or once `keeps_waiting` says no, which is called
  // ten times a second.
  std::optional<Json> ask(Json request, const std::function<bool()>& keeps_waiting) const;

 private:
  Caller();

  int socket_ = -1;
  bool watches_ = false;
  std::vector<Metric> metrics_;
  std::vector<std::string> rewards_;
};

}  // namespace shardtune
