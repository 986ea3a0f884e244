#pragma once

#include <cstdint>

#include "ops/operands.h"

// Attention's small matmuls on AMX, whose eight registers are tiles of up to 16 rows of 16 words.
namespace shardtune::ops::tuned {

// out [rows, cols] = left [rows, steps] right [steps, cols], all row-major. The operands are words of two bf16 values
// that are neighbours along the depth, and `cols` is a multiple of 16. Strides count words.
struct TileMatmul {
  const float* left;
  int64_t left_stride;
  const float* right;
  int64_t right_stride;
  float* out;
  int64_t out_stride;
  int64_t rows;
  int64_t cols;
  int64_t steps;
  Write write;
};

// Only if `has_amx()`.
void multiply_on_amx(const TileMatmul& call);

}  // namespace shardtune::ops::tuned
