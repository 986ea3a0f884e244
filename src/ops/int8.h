#pragma once

#include <cstdint>

// How a matmul in 8 bits rounds its operands, which is the same on every machine.
//
// Both are cut into blocks along the summed dimension, each with a scale of its own, so that an outlier channel
// coarsens only its neighbours. A code is the value times kLimit / extent, rounded to the nearest, ties to even.
namespace shardtune::ops::int8 {

constexpr int64_t kBlock = 64;

// The code of a value as large as its block's extent, which is the least that meets the three bounds below.
constexpr float kLimit = 127;

// 1. Every code fits a byte.
// 2. Without VNNI, a block's products are summed in 16 bits, in two halves: of every four, the first two and the last
//    two. By Cauchy-Schwarz such a sum fits if the norms of both operands' 32 codes multiply to less than 2^15. These
//    limits leave room for the rounding, which adds up to sqrt(32) / 2 to each norm.
constexpr float kActivationNorm = 181;
constexpr float kWeightNorm = 174;
static_assert((kActivationNorm + 3) * (kWeightNorm + 3) < 0x1p15F);
// 3. The instruction that multiplies bytes adds two neighbours' products, and saturates. An activation's byte is at
//    most 255, so the magnitudes of two neighbouring weights' codes must add up to no more than 128, once rounded.

// The bounds are taken on magnitudes that are cut to these bits, and are at least kLeastMagnitude. Their squares are
// then exact, with or without a fused multiply-add. They are summed by adding the block's upper half to its lower
// until four sums are left, which vectors of any width can do.
constexpr int32_t kMagnitudeBits = 0x7ffff000;
constexpr float kLeastMagnitude = 0x1p-60F;

// A smaller extent counts as this, so that the product of two scales is never subnormal.
constexpr float kLeastExtent = 0x1p-50F;

// A weight that is rounded ahead is words [kept_rows(outputs), kept_words(inputs)]. Each kOutputsTogether of those rows
// belong to as many outputs, so weights whose outputs are a multiple of that can be stacked.
constexpr int64_t kOutputsTogether = 32;
constexpr int64_t kKeptBlockWords = kBlock / 4 + 2;  // The codes, their scale, and their sums if the kernels need them.
constexpr int64_t kept_rows(int64_t outputs) {
  return (outputs + kOutputsTogether - 1) / kOutputsTogether * kOutputsTogether;
}
constexpr int64_t kept_words(int64_t inputs) { return (inputs + kBlock - 1) / kBlock * kKeptBlockWords; }

}  // namespace shardtune::ops::int8
