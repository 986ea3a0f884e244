#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>

namespace shardtune {

// If this variable names a file, that holds the latest update as {"label", "detail", "fraction"}, for other programs.
constexpr const char* kProgressVariable = "SHARDTUNE_PROGRESS_FILE";

// A bar with the time left on a terminal, and plain lines elsewhere: the first update, the last, and one every few
// seconds between them.
class Progress {
 public:
  // `done` is what was finished before this bar began, and does not count towards the rate.
  Progress(std::string label, int64_t total, int64_t done = 0);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  // `detail` follows the bar, as in "step 3/40  loss 1.92".
  void update(int64_t done, std::string_view detail);

 private:
  using Clock = std::chrono::steady_clock;

  std::string label_;
  int64_t total_;
  int64_t done_at_start_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point next_print_ = start_;
  Clock::time_point next_report_ = start_;
};

}  // namespace shardtune
