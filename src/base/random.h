#pragma once

#include <cmath>
#include <cstdint>
#include <numbers>
#include <string_view>

namespace shardtune {

// Counter-based random numbers: a value depends on its coordinates alone (seed, purpose, step, element...), never on
// who asks for it or in what order. Changing this changes every run's shuffling and initial weights.
class RandomStream {
 public:
  explicit constexpr RandomStream(uint64_t seed) : key_(mix(seed)) {}

  // An independent stream for one more coordinate.
  constexpr RandomStream at(uint64_t coordinate) const { return RandomStream(bits(coordinate)); }
  constexpr RandomStream at(std::string_view name) const {
    RandomStream stream = at(name.size());
    for (const unsigned char c : name) stream = stream.at(c);
    return stream;
  }

  constexpr uint64_t bits(uint64_t counter) const { return mix(key_ + counter * kGoldenRatio); }

  // In [0, 1).
  constexpr float uniform(uint64_t counter) const { return static_cast<float>(bits(counter) >> 40) * 0x1p-24F; }

  // With mean 0 and deviation 1, by the Box-Muller transform.
  float normal(uint64_t counter) const {
    const double radius = std::sqrt(-2 * std::log(1.0 - uniform(2 * counter)));
    return static_cast<float>(radius * std::cos(2 * std::numbers::pi * uniform(2 * counter + 1)));
  }

 private:
  static constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;

  // One round of SplitMix64.
  static constexpr uint64_t mix(uint64_t x) {
    x += kGoldenRatio;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
    x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
    return x ^ (x >> 31);
  }

  uint64_t key_;
};

}  // namespace shardtune
