// The innermost loop of a matmul in 8 bits, on AMX. Highway compiles this for one instruction set only.
//
// One instruction multiplies 16 rows by 16 columns over one block, in 16 cycles. Each block has its own scales, so the
// products then go through memory to the vector units, which take 32 cycles to scale them and set the pace. VNNI takes
// 152 for both. The two kinds of unit work at once, on different blocks, and the result has the bits of VNNI's.
//
// Both operands are biased. Two signed ones would save a quarter of the vector work, but the emulator that tests this
// multiplies only unsigned bytes correctly.
#pragma once

#include <bit>

#include "ops/tuned/int8_blocks-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {

constexpr int64_t kAmxRows = 16;
static_assert(kTileRows == 2 * kAmxRows && kBlockWords == kAmxRows && kLanes * sizeof(float) == kLineBytes);

// An integer below 2^22 in magnitude that is added to this float's bits is added to its value. So one subtraction both
// converts a sum and takes a bias out of it. With codes a and w:
//   sum((a + 128) (w + 128)) - 128 sum(w) - 128 sum(a + 128) = sum(a w)
constexpr float kWholeFloats = 0x1.8p23F;
static_assert(int8::kBlock * (128 * 128 + kBias * 255) < 1 << 22);

// `sums` has the sums of each half's codes, in 16 bits.
HWY_INLINE IntVec weight_offsets(IntVec sums) {
  return hn::Add(hn::WidenMulPairwiseAdd(kInts, hn::BitCast(kShorts, sums), hn::Set(kShorts, -kBias)),
                 hn::Set(kInts, std::bit_cast<int32_t>(kWholeFloats)));
}

HWY_INLINE void set_activation_offset(ActivationBlock& block, int64_t row) {
  const auto sums = hn::SumsOf8(hn::BitCast(kUnsignedBytes, hn::Load(kInts, block.words[row])));
  block.offsets[row] = kWholeFloats + static_cast<float>(kBias * hn::ReduceSum(hn::DFromV<decltype(sums)>(), sums));
}

// A thread holds one while it calls the kernel. Releasing the tiles lets the core sleep deeply, and switch cheaply.
class TileRegisters {
 public:
  TileRegisters() {
    struct alignas(kLineBytes) Config {
      uint8_t palette = 1;
      uint8_t reserved[15] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    };
    static constexpr Config kConfig;
    asm volatile("ldtilecfg %0" : : "m"(kConfig));
  }
  TileRegisters(const TileRegisters&) = delete;
  TileRegisters& operator=(const TileRegisters&) = delete;
  ~TileRegisters() { asm volatile("tilerelease"); }
};

// The sums of one block, with the biases in them.
struct alignas(kLineBytes) BlockSums {
  int32_t values[kTileRows][kPanelCols];
};

// The instructions are spelled out, since GCC's intrinsics do not say which memory they touch. Tiles 0 to 3 hold sums,
// 4 and 5 the two halves of the rows, and 6 and 7 those of the columns.
template <int kHalf>
HWY_INLINE void multiply_half(const ActivationBlock& a) {
  asm volatile(
      "tileloadd (%[rows], %[stride]), %%tmm%c[a]\n"
      "tilezero %%tmm%c[left]\n"
      "tdpbuud %%tmm6, %%tmm%c[a], %%tmm%c[left]\n"
      "tilezero %%tmm%c[right]\n"
      "tdpbuud %%tmm7, %%tmm%c[a], %%tmm%c[right]"
      :
      : [rows] "r"(a.words[kHalf * kAmxRows]), [stride] "r"(sizeof(a.words[0])), [a] "n"(4 + kHalf),
        [left] "n"(2 * kHalf), [right] "n"(2 * kHalf + 1)
      : "memory");
}

template <int kHalf>
HWY_INLINE void store_half(BlockSums& sums) {
  asm volatile(
      "tilestored %%tmm%c[left], (%[rows], %[stride])\n"
      "tilestored %%tmm%c[right], 64(%[rows], %[stride])"
      :
      : [rows] "r"(sums.values[kHalf * kAmxRows]), [stride] "r"(sizeof(sums.values[0])), [left] "n"(2 * kHalf),
        [right] "n"(2 * kHalf + 1)
      : "memory");
}

// The weights pass through once, so they are loaded with the hint not to displace anything.
HWY_INLINE void start_block(const ActivationBlock& a, const WeightBlock& w, int64_t rows) {
  asm volatile("tileloaddt1 (%0, %1), %%tmm6\n tileloaddt1 64(%0, %1), %%tmm7"
               :
               : "r"(w.words[0]), "r"(sizeof(w.words[0]))
               : "memory");
  multiply_half<0>(a);
  if (rows > kAmxRows) multiply_half<1>(a);
}

HWY_INLINE void store_block(BlockSums& sums, int64_t rows) {
  store_half<0>(sums);
  if (rows > kAmxRows) store_half<1>(sums);
}

using Totals = Vec[kTileRows][kPanelVectors];

// The totals do not fit the registers, so each visit to them adds two blocks if it can.
template <int kBlocks>
HWY_INLINE void add_blocks(const ActivationBlock* a, const WeightBlock* w, const BlockSums* sums, Span rows,
                           Totals& totals) {
  IntVec offsets[kBlocks][kPanelVectors];
  Vec scales[kBlocks][kPanelVectors];
  HWY_UNROLL(2) for (int block = 0; block < kBlocks; ++block) {
    HWY_UNROLL(2) for (int v = 0; v < kPanelVectors; ++v) {
      offsets[block][v] = hn::Load(kInts, w[block].offsets + v * kLanes);
      scales[block][v] = hn::Load(kFloats, w[block].scales + v * kLanes);
    }
  }
  for (int64_t row = rows.first; row < rows.end(); ++row) {
    Vec total[kPanelVectors] = {totals[row][0], totals[row][1]};
    HWY_UNROLL(2) for (int block = 0; block < kBlocks; ++block) {
      HWY_UNROLL(2) for (int v = 0; v < kPanelVectors; ++v) {
        const IntVec bits = hn::Add(hn::Load(kInts, sums[block].values[row] + v * kLanes), offsets[block][v]);
        const Vec sum = hn::Sub(hn::BitCast(kFloats, bits), splat(a[block].offsets[row]));
        total[v] = hn::MulAdd(sum, hn::Mul(splat(a[block].scales[row]), scales[block][v]), total[v]);
      }
    }
    totals[row][0] = total[0];
    totals[row][1] = total[1];
  }
}

// A tile's rows by a panel, over so many blocks of each.
inline HWY_NOINLINE HWY_FLATTEN void multiply_int8_tile(const ActivationBlock* a, const WeightBlock* w, int64_t blocks,
                                                        const TileTarget& target) {
  const int64_t rows = std::min(target.rows, kTileRows);
  BlockSums sums[4];  // A pair of blocks that is being scaled, and the next.
  for (int64_t block = 0; block < std::min<int64_t>(blocks, 2); ++block) {
    start_block(a[block], w[block], rows);
    store_block(sums[block], rows);
  }
  Totals totals;
  for (auto& row : totals) row[0] = row[1] = splat(0);
  for (int64_t row = 0; row < rows; ++row)
    prefetch_bytes(target.corner + row * target.stride, kPanelCols * sizeof(float));

  int64_t block = 0;
  for (; block + 2 <= blocks; block += 2) {
    for (int64_t half = 0; half < 2; ++half) {
      const int64_t ahead = block + 2 + half;
      if (ahead < blocks) start_block(a[ahead], w[ahead], rows);
      add_blocks<2>(a + block, w + block, sums + block % 4, part_of(rows, 1, 2, half), totals);
      if (ahead < blocks) store_block(sums[ahead % 4], rows);
    }
  }
  if (block < blocks) add_blocks<1>(a + block, w + block, sums + block % 4, {0, rows}, totals);
  // A copy is not read again after each store.
  TileTarget(target).store(totals);
}

}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
