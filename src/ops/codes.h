#pragma once

#include <cstdint>
#include <span>

namespace shardtune::ops {

// Shards and tiles are cut at multiples of this many elements from a tensor's start, so that whatever is computed by
// the block does not depend on the layout.
constexpr int64_t kBlockElements = 256;

// Ways to keep a value as the nearest of a few levels in [-1, 1], times the largest magnitude in its group.
enum class Code : uint8_t {
  kNf4,        // QLoRA's 16 quantiles of the normal distribution, in groups of 64.
  kSigned8,    // The dynamic levels of 8-bit Adam, which span seven decades, in groups of 256,
  kUnsigned8,  // and the same for values that are never negative.
};

constexpr int64_t bits_of(Code code) { return code == Code::kNf4 ? 4 : 8; }
constexpr int64_t group_of(Code code) { return code == Code::kNf4 ? 64 : kBlockElements; }

// A block is stored in 32-bit words: its codes, the earlier in the lower bits, and then its groups' fp32 magnitudes.
constexpr int64_t code_words(Code code) { return kBlockElements * bits_of(code) / 32; }
constexpr int64_t block_words(Code code) { return code_words(code) + kBlockElements / group_of(code); }

// The words that hold `elements`, of which the last block may be short.
constexpr int64_t words_for(Code code, int64_t elements) {
  return (elements + kBlockElements - 1) / kBlockElements * block_words(code);
}

// Rising. A value's code is the number of `boundaries` below it, which lie halfway between the levels.
std::span<const float> levels_of(Code code);
std::span<const float> boundaries_of(Code code);

// Stands in for a group's magnitude when that is smaller, so that a group of zeros divides by no zero.
constexpr float kLeastMagnitude = 1e-30F;

}  // namespace shardtune::ops
