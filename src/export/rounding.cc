#include "export/rounding.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

namespace shardtune::exporting {
namespace {

constexpr uint32_t kExponentBits = 0x7f80'0000;
constexpr float kLeastKept = 0.99F;
// Loops over this many elements at a time are vectorised, and give the same sums at any vector width.
constexpr size_t kLanes = 16;

// A 32-bit hash, since 64-bit products have no vector form before AVX-512.
inline uint32_t scrambled(uint32_t x) {
  x = (x ^ (x >> 16)) * 0x85eb'ca6b;
  x = (x ^ (x >> 13)) * 0xc2b2'ae35;
  return x ^ (x >> 16);
}

// A carry out of the dropped bits moves the magnitude up by one step. What is not finite stays as it is, by a mask,
// since a choice would become a branch and keep the loops from being vectorised.
inline float cut_after_adding(float value, uint32_t addend, uint32_t dropped_bits) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t if_finite = -static_cast<uint32_t>((bits & kExponentBits) != kExponentBits);
  return std::bit_cast<float>((bits + (addend & if_finite)) & ~(dropped_bits & if_finite));
}

template <typename Body>
[[gnu::always_inline]] inline void for_each_lane(size_t count, const Body& body) {
  size_t first = 0;
  for (; first + kLanes <= count; first += kLanes) {
#pragma GCC unroll 2
    for (size_t lane = 0; lane < kLanes; ++lane) body(first + lane, lane);
  }
  for (size_t lane = 0; first + lane < count; ++lane) body(first + lane, lane);
}

[[gnu::target_clones("avx2", "default")]] void round_at_random(std::span<float> values, uint32_t first_counter,
                                                               uint32_t dropped_bits) {
  for_each_lane(values.size(), [=](size_t i, size_t /*lane*/) {
    const uint32_t draw = scrambled(first_counter + static_cast<uint32_t>(i));
    values[i] = cut_after_adding(values[i], draw & dropped_bits, dropped_bits);
  });
}

// Projects what rounding to nearest leaves of the change onto the change.
[[gnu::target_clones("avx2", "default")]] bool nearest_keeps_change(std::span<const float> start,
                                                                    std::span<const float> values,
                                                                    uint32_t dropped_bits) {
  std::array<float, kLanes> surplus{};
  for_each_lane(values.size(), [&](size_t i, size_t lane) {
    const float change = values[i] - start[i];
    const float kept = cut_after_adding(values[i], dropped_bits / 2, dropped_bits) - start[i];
    surplus[lane] += change * (kept - kLeastKept * change);
  });
  return std::accumulate(surplus.begin(), surplus.end(), 0.0F) >= 0;
}

}  // namespace

// fp16's subnormal numbers have fewer bits still, but their steps of 6e-8 are too fine to matter.
StochasticRounding::StochasticRounding(std::string_view tensor, ops::DType type)
    : random_(RandomStream(0).at("rounding").at(tensor)),
      dropped_bits_(type == ops::DType::kBF16  ? 0xffff
                    : type == ops::DType::kF16 ? 0x1fff
                                               : 0) {}

void StochasticRounding::apply(int64_t first_element, std::span<float> values) const {
  if (dropped_bits_ != 0)
    round_at_random(values, static_cast<uint32_t>(random_.bits(0) + first_element), dropped_bits_);
}

void StochasticRounding::apply_if_needed(int64_t first_element, std::span<const float> start,
                                         std::span<float> values) const {
  if (dropped_bits_ != 0 && !nearest_keeps_change(start, values, dropped_bits_)) apply(first_element, values);
}

}  // namespace shardtune::exporting
