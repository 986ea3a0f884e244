#pragma once

#include "ops/cpu.h"
#include "ops/tuned/panel_matmul.h"

// Panel matmuls of two bf16 operands, whose sums stay in fp32 until the result is written.
namespace shardtune::ops::tuned {

// A thread's scratch memory, at most.
constexpr int64_t kBf16ThreadBytes = 2308 << 10;

// Whether bf16 matmuls are better left to oneDNN, which then has instructions that the panels do not use.
bool bf16_goes_to_onednn();

// Whether the panels can make these additions before they round the result.
bool can_fuse_in_bf16(std::span<const ThinMatmul> additions);

// All in one parallel loop. A result is bf16 or fp32, and a call with additions has no transposed left operand.
void multiply_in_bf16_panels(std::span<const MatmulCall> calls, Scratch& per_thread);

// A weight [outputs, inputs] can be packed ahead, into contiguous words [outputs, inputs / 2], if it fills them.
// Weights that are packed one below the other are the panels of their stack.
constexpr bool fills_bf16_panels(int64_t outputs, int64_t inputs) { return outputs % 32 == 0 && inputs % 8 == 0; }
void pack_bf16_weight(const Matrix& weight, const Matrix& words);

// With more rows, packing is a small part of a matmul, and the panels are better made afresh in the cache.
constexpr int64_t kMostRowsOnPacked = 256;

// Up to this many rows of generation, a weight is read where it lies and widened. Once the arithmetic bounds the
// matmul, instructions for bf16 outrun fp32's.
inline int64_t most_widened_rows() { return has_bf16_instructions() ? 8 : kFewRows; }

// Whether so many texts at once would be multiplied by a weight that is packed ahead.
inline bool decodes_in_bf16_panels(int64_t texts) {
  return texts > most_widened_rows() && texts <= kMostRowsOnPacked && !bf16_goes_to_onednn();
}

}  // namespace shardtune::ops::tuned
