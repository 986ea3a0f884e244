// Between values and their codes. A warp takes a block of 256 values, so a thread has one word of codes, or two.
#include "ops/gpu/kernels/calls.h"
#include "ops/gpu/kernels/teams.cuh"

namespace shardtune::ops::gpu::kernels {

static_assert(kBlockElements == kWarp * kPack);
constexpr int kMostLevels = 256;

// Each thread looks up another entry, which shared memory serves at once and constant memory would not.
SHARDTUNE_DEVICE void share_table(const Matrix& table, float* shared) {
  for (int i = static_cast<int>(threadIdx.x); i < table.cols; i += kThreads) shared[i] = read<float>(table, 0, i);
  __syncthreads();
}

// As bits, which order magnitudes as floats do and put NaN on top.
SHARDTUNE_DEVICE uint32_t largest_magnitude(const Pack& values, int lanes) {
  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) largest = std::max<uint32_t>(largest, __float_as_uint(values[i]) & 0x7fffffff);
  return warp_max(largest, lanes);
}

SHARDTUNE_DEVICE void write_codes(const Matrix& packed, const Team& team, int bits, uint64_t codes) {
  const int words = bits * kPack / 32;
  write(packed, team.index, team.lane * words, static_cast<uint32_t>(codes));
  if (words == 2) write(packed, team.index, team.lane * words + 1, static_cast<uint32_t>(codes >> 32));
}

SHARDTUNE_KERNEL(Quantise) {
  __shared__ float boundaries[kMostLevels];
  share_table(call.boundaries, boundaries);
  const Team team(kWarp);
  if (team.index >= call.blocks.rows) return;
  const int bits = static_cast<int>(bits_of(call.code));
  const int group_lanes = static_cast<int>(group_of(call.code) / kPack);
  const Pack values = load({team.index, team.lane * kPack, kPack}, call.blocks);
  const float largest = __uint_as_float(largest_magnitude(values, group_lanes));
  const float magnitude = largest < kLeastMagnitude ? kLeastMagnitude : largest;
  uint64_t codes = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    const float level = values[i] / magnitude;
    int below = 0;
    for (int step = 1 << (bits - 1); step > 0; step /= 2) below += boundaries[below + step - 1] >= level ? 0 : step;
    codes |= static_cast<uint64_t>(below) << (i * bits);
  }
  write_codes(call.packed, team, bits, codes);
  if (team.lane % group_lanes == 0)
    write(call.packed, team.index, code_words(call.code) + team.lane / group_lanes, magnitude);
}

// To the nearest, for a finite value below 448. Any other becomes NaN.
SHARDTUNE_DEVICE uint32_t e4m3_of(float value) {
  const uint32_t sign = __float_as_uint(value) >> 31 << 7;
  const float magnitude = fabsf(value);
  if (magnitude < 0x1p-6F) return sign | static_cast<uint32_t>(rintf(magnitude * 0x1p9F));
  const uint32_t bits = __float_as_uint(magnitude);
  const uint32_t rounded = (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
  return sign | (magnitude < 448 ? rounded - ((127 - 7) << 3) : 0x7f);
}

SHARDTUNE_KERNEL(EncodeFp8) {
  const Team team(kWarp);
  if (team.index >= call.blocks.rows) return;
  const Pack values = load({team.index, team.lane * kPack, kPack}, call.blocks);
  // Of the power of two that brings the block's largest value into [128, 256).
  const uint32_t exponent = std::clamp<uint32_t>(largest_magnitude(values, kWarp) >> 23, 16, 254) - 7;
  const float inverse = __uint_as_float((254 - exponent) << 23);
  uint64_t codes = 0;
#pragma unroll
  for (int i = 0; i < kPack; ++i) codes |= uint64_t{e4m3_of(values[i] * inverse)} << (i * 8);
  write_codes(call.packed, team, 8, codes);
  if (team.lane == 0) write(call.packed, team.index, kFp8BlockWords - 1, exponent << 23);
}

SHARDTUNE_KERNEL(Dequantise) {
  constexpr int kEach = Dequantise::kPacksEach;
  __shared__ float levels[kMostLevels];
  const int lane = static_cast<int>(threadIdx.x) % kWarp;
  const int64_t first = int64_t{blockIdx.x} * kEach * kWarps + threadIdx.x / kWarp;
  const int words = call.bits * kPack / 32;
  const int group = lane * kPack / call.group;

  // Codes are small, so many reads must be under way to keep the memory busy.
  std::array<uint3, kEach> fetched{};  // One or two words of codes, and the word that has their scale.
#pragma unroll
  for (int n = 0; n < kEach; ++n) {
    const int64_t block = first + n * kWarps;
    if (block >= call.blocks.rows) continue;
    fetched[n].x = read<uint32_t>(call.packed, block, lane * words);
    if (words == 2) fetched[n].y = read<uint32_t>(call.packed, block, lane * words + 1);
    fetched[n].z = read<uint32_t>(call.packed, block, kWarp * words + (call.has_byte_scales ? group / 4 : group));
  }
  share_table(call.levels, levels);

#pragma unroll
  for (int n = 0; n < kEach; ++n) {
    const int64_t block = first + n * kWarps;
    if (block >= call.blocks.rows) continue;
    const uint32_t exponent = fetched[n].z >> (group % 4 * 8) & 0xff;
    const float power = exponent == 0 ? 0x1p-127F : __uint_as_float(exponent << 23);
    const float scale = call.has_byte_scales ? power : __uint_as_float(fetched[n].z);
    Pack values;
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const uint32_t wide = (i < 4 ? fetched[n].x : fetched[n].y) >> (i % 4 * 8) & 0xff;
      values[i] = levels[words == 2 ? wide : fetched[n].x >> (i * 4) & 0xf] * scale;
    }
    store({block, lane * kPack, kPack}, call.blocks, values);
  }
}

// Neighbouring warps share a row of the weight, so that all but the first find it in the cache.
SHARDTUNE_KERNEL(Nf4Matmul) {
  constexpr int kRows = Nf4Matmul::kRows;
  constexpr int kEach = Nf4Matmul::kPacksEach;
  __shared__ float levels[1 << bits_of(Code::kNf4)];
  share_table(call.levels, levels);
  const Team team(kWarp);
  const int64_t bands = (call.in.rows + kRows - 1) / kRows;
  const int64_t column = team.index / bands;
  const int64_t first = (team.index - column * bands) * kRows;
  if (column >= call.out.cols) return;
  std::array<float, kRows> sums{};
#pragma unroll 1
  for (int64_t start = int64_t{team.lane} * kPack; start < call.in.cols; start += kEach * kBlockElements) {
    std::array<uint32_t, kEach> codes{};
    std::array<float, kEach> scales{};
#pragma unroll
    for (int n = 0; n < kEach; ++n) {
      if (start + n * kBlockElements >= call.in.cols) continue;
      const uint64_t element = column * call.in.cols + start + n * kBlockElements;
      const auto block = static_cast<int64_t>(element / kBlockElements);
      const auto place = static_cast<int>(element % kBlockElements);
      codes[n] = read<uint32_t>(call.packed, block, place / kPack);
      scales[n] = read<float>(call.packed, block, code_words(Code::kNf4) + place / group_of(Code::kNf4));
    }
#pragma unroll
    for (int n = 0; n < kEach; ++n) {
      const int64_t col = start + n * kBlockElements;
      if (col >= call.in.cols) continue;
      Pack weights;
#pragma unroll
      for (int i = 0; i < kPack; ++i) weights[i] = levels[codes[n] >> (i * 4) & 0xf] * scales[n];
      if (!is_wide(call.in))
        weights = each([](float x) { return __uint_as_float(narrowed(0, x, DType::kBF16)); }, weights);
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (first + i < call.in.rows) sums[i] += sum_of(times(weights, load({first + i, col, kPack}, call.in)));
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const float sum = warp_sum(sums[i]);
    if (team.lane > 0 || first + i >= call.in.rows) continue;
    set_value(call.out, first + i, column, sum + (call.base.data ? value_at(call.base, first + i, column) : 0));
  }
}

}  // namespace shardtune::ops::gpu::kernels
