#pragma once

#include <atomic>

#include "comm/silence.h"

namespace shardtune::comm {

// A rank is saving its state from the end of its process. While one of these lives, those who would end the process
// soon after a verdict wait for up to a minute.
class HandOver {
 public:
  static constexpr Duration kLongest = std::chrono::minutes(1);

  // How long after a verdict the process may live, if that is `usual` without a hand-over.
  static Duration time_to_end(Duration usual) { return count() > 0 ? kLongest + usual : usual; }

  HandOver() { ++count(); }
  HandOver(const HandOver&) = delete;
  HandOver& operator=(const HandOver&) = delete;
  ~HandOver() { --count(); }

 private:
  static std::atomic<int>& count();
};

}  // namespace shardtune::comm
