#pragma once

#include <cstdint>
#include <span>

namespace shardtune::ops {

// Shards and tiles are cut at multiples of this many elements from a tensor's start, so that whatever is computed by
// the block does not depend on the layout.
constexpr int64_t kBlockElements = 256;

// Ways to keep a value as one of a few levels, times a scale for its group.
enum class Code : uint8_t {
  // Our own, with levels in [-1, 1] and a group's largest magnitude as its scale.
  kNf4,        // QLoRA's 16 quantiles of the normal distribution, in groups of 64.
  kSigned8,    // The dynamic levels of 8-bit Adam, which span seven decades, in groups of 256,
  kUnsigned8,  // and the same for values that are never negative.
  // Those in which models are published.
  kFp8,    // E4M3, in groups of 128.
  kMxfp4,  // E2M1, in groups of 32 whose scale is a byte: a power of two's biased exponent.
};

constexpr int64_t bits_of(Code code) { return code == Code::kNf4 || code == Code::kMxfp4 ? 4 : 8; }
constexpr int64_t group_of(Code code) {
  return code == Code::kNf4 ? 64 : code == Code::kFp8 ? 128 : code == Code::kMxfp4 ? 32 : kBlockElements;
}
constexpr bool is_published(Code code) { return code == Code::kFp8 || code == Code::kMxfp4; }

// A block is stored in 32-bit words: its codes, the earlier in the lower bits, and then its groups' scales.
constexpr int64_t code_words(Code code) { return kBlockElements * bits_of(code) / 32; }
constexpr int64_t scale_words(Code code) { return kBlockElements / group_of(code) / (code == Code::kMxfp4 ? 4 : 1); }
constexpr int64_t block_words(Code code) { return code_words(code) + scale_words(code); }

// The words that hold `elements`, of which the last block may be short.
constexpr int64_t words_for(Code code, int64_t elements) {
  return (elements + kBlockElements - 1) / kBlockElements * block_words(code);
}

// By code.
std::span<const float> levels_of(Code code);

// MXFP4's scales, by their byte.
std::span<const float> powers_of_two();

// For our own codes, whose levels rise. A value's code is the number of these below it: they lie halfway between.
std::span<const float> boundaries_of(Code code);

// Stands in for a group's magnitude when that is smaller, so that a group of zeros divides by no zero.
constexpr float kLeastMagnitude = 1e-30F;

}  // namespace shardtune::ops
