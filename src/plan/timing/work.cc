#include "plan/timing/work.h"

#include <algorithm>

namespace shardtune::timing {

Work::Work(std::initializer_list<std::pair<Kind, double>> some) {
  for (const auto& [kind, amount] : some) amounts[kind] += amount;
}

Work& Work::operator+=(const Work& other) {
  for (size_t kind = 0; kind < kKinds; ++kind) amounts[kind] += other.amounts[kind];
  return *this;
}

Work operator*(double times, Work work) {
  for (double& amount : work.amounts) amount *= times;
  return work;
}

// By Gauss-Seidel: each kind in turn gets the time of its reading that the others leave.
Speeds Speeds::fit(std::span<const Reading> readings) {
  constexpr int kRounds = 64;
  constexpr double kLeastShare = 0.01;  // Noise may leave less than nothing.
  Speeds speeds;
  for (int round = 0; round < kRounds; ++round) {
    for (const Reading& reading : readings) {
      double& own = speeds.seconds[reading.kind];
      own = 0;
      const double left = reading.seconds - speeds.time_of(reading.work);
      own = std::max(left, kLeastShare * reading.seconds) / reading.work[reading.kind];
    }
  }
  return speeds;
}

Speeds Speeds::for_one_of(int ranks, int cores, bool on_gpu) const {
  const double on_device = on_gpu ? 1 : ranks;
  const double on_core = std::max(1.0, static_cast<double>(ranks) / cores);
  Speeds share{seconds, /*queues_calls=*/on_gpu};
  for (size_t kind = 0; kind < kKinds; ++kind)
    share.seconds[kind] *= kind < kCall ? on_device : kind < kHostUpdate ? on_core : ranks;
  return share;
}

double Speeds::time_of(const Work& work) const {
  double on_device = 0;
  double on_host = 0;
  for (size_t kind = 0; kind < kKinds; ++kind)
    (kind < kCall ? on_device : on_host) += work.amounts[kind] * seconds[kind];
  return on_device + on_host - (queues_calls ? std::min(on_device, work[kCall] * seconds[kCall]) : 0);
}

}  // namespace shardtune::timing
