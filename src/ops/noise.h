#pragma once

#include <cstdint>

// The random bits of dropout and NEFTune. They depend on a token's key, the site and the column alone, and take only
// 32-bit arithmetic, so that vectors and devices give the same ones. Changing this changes every such run.
namespace shardtune::ops::noise {

constexpr uint32_t kColumnStride = 0x9e3779b9;
constexpr uint32_t kFirstFactor = 0x21f0aaad;
constexpr uint32_t kSecondFactor = 0x735a2d97;
constexpr int kBits = 24;  // As many as a float holds.

constexpr uint32_t mix(uint32_t x) {
  x = (x ^ (x >> 16)) * kFirstFactor;
  x = (x ^ (x >> 15)) * kSecondFactor;
  return x ^ (x >> 15);
}

constexpr uint32_t row_key(uint32_t token_key, uint32_t site) { return mix(token_key ^ mix(site)); }

// In [0, 1).
constexpr float uniform(uint32_t row, uint32_t column) {
  return static_cast<float>(mix(row ^ (column * kColumnStride)) >> (32 - kBits)) * 0x1p-24F;
}

}  // namespace shardtune::ops::noise
