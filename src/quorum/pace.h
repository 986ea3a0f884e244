#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <vector>

// How fast replicas compute, and the weights by which they therefore partition a step's samples. Times go in, and
// nothing here reads a clock.
namespace shardtune::quorum {

// Tokens a second, over a replica's latest steps. Zeros until enough of those have been measured.
struct Speed {
  double low = 0;
  double median = 0;
  double high = 0;
};

class Speedometer {
 public:
  // After so many readings it knows a speed. Each covers a step or more, and at least kShortestReading.
  static constexpr int kReadings = 12;
  static constexpr double kShortestReading = 0.2;  // In seconds.

  // In a step that took `step_seconds` in all, the replica computed `tokens` in `seconds`.
  void add(int64_t tokens, double seconds, double step_seconds);

  // Leaves out the fastest reading and the slowest, which a single pause or save would otherwise decide.
  Speed speed() const;

 private:
  struct Reading {
    int64_t tokens = 0;
    double seconds = 0;
    double step_seconds = 0;
  };

  Reading open_;
  std::deque<double> speeds_;
};

// What a replica tells the others with its vote.
struct Pace {
  int64_t ranks = 1;
  int64_t weight = 0;  // The speed for which its share was set, or 0 if that goes by its ranks.
  Speed speed;
};

// To which the replicas' shares are in proportion. One without a weight is taken to be as fast, rank for rank, as those
// that have one.
std::vector<int64_t> weights_of(std::span<const Pace> paces);

// Sets the weights for the next step. A change alters the rounding of the sums, so they stay as they are unless one
// replica holds up the others in nearly every reading. They go back to the ranks when those do about as well.
void rebalance(std::span<Pace> paces);

}  // namespace shardtune::quorum
