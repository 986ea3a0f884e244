#pragma once

#include <cstdint>

// How a matmul in 8 bits rounds its operands, which is the same on every machine.
//
// Both are cut into blocks along the summed dimension, each with a scale of its own, so that an outlier channel
// coarsens only its neighbours. A code is the value times limit / extent, rounded to the nearest, ties to even.
namespace shardtune::ops::int8 {

constexpr int64_t kBlock = 64;

// An activation block's extent is its largest magnitude.
constexpr float kActivationLimit = 127;

// Without VNNI, products of bytes are summed in 16 bits, four at a time: of every eight, those at 0, 1, 4 and 5, and
// those at 2, 3, 6 and 7. An activation's byte is at most 255, so a sum fits if the positive weights of its four add
// up to no more than 128, and the negative ones likewise. A weight block's extent is therefore the largest such sum,
// and the limit leaves room for four roundings.
constexpr float kWeightLimit = 126;

// A smaller extent counts as this, so that the product of two scales is never subnormal.
constexpr float kLeastExtent = 0x1p-50F;

// A weight that is rounded ahead is words [kept_rows(outputs), kept_words(inputs)]. Each kOutputsTogether of those rows
// belong to as many outputs, so weights whose outputs are a multiple of that can be stacked.
constexpr int64_t kOutputsTogether = 32;
constexpr int64_t kKeptBlockWords = kBlock / 4 + 2;  // The codes, their scale, and their sum if the kernels need it.
constexpr int64_t kept_rows(int64_t outputs) {
  return (outputs + kOutputsTogether - 1) / kOutputsTogether * kOutputsTogether;
}
constexpr int64_t kept_words(int64_t inputs) { return (inputs + kBlock - 1) / kBlock * kKeptBlockWords; }

}  // namespace shardtune::ops::int8
