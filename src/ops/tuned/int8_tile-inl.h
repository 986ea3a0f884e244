// The innermost loop of a matmul in 8 bits, on the vector units. Highway compiles this once per instruction set, so the
// guard toggles.
#if defined(SHARDTUNE_INT8_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDTUNE_INT8_TILE_INL_H
#undef SHARDTUNE_INT8_TILE_INL_H
#else
#define SHARDTUNE_INT8_TILE_INL_H
#endif

#include "ops/tuned/int8_blocks-inl.h"

#if HWY_TARGET == HWY_AVX3_SPR
#include "ops/tuned/int8_amx_tile-inl.h"
#else

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {

// Here the offsets are the sums of each half's codes, in 16 bits, and only the weights have them.
HWY_INLINE IntVec weight_offsets(IntVec sums) { return sums; }
HWY_INLINE void set_activation_offset(ActivationBlock& /*block*/, int64_t /*row*/) {}

// What a thread holds while it calls the kernel, which is nothing without AMX.
struct TileRegisters {};

// The two ways to sum a block's products, which give the same integers. Here each lane is the two halves' sums. On the
// way they wrap around, but ops/int8.h makes sure that they fit in the end.
struct SumsIn16Bits {
  static HWY_INLINE IntVec start(IntVec code_sums) {
    return hn::BitCast(kInts, hn::Mul(hn::BitCast(kShorts, code_sums), hn::Set(kShorts, -kBias)));
  }
  static HWY_INLINE IntVec add(IntVec a, IntVec w, IntVec sum) {
    const auto pairs = hn::SatWidenMulPairwiseAdd(kShorts, hn::BitCast(kUnsignedBytes, a), hn::BitCast(kBytes, w));
    sum = hn::BitCast(kInts, hn::Add(hn::BitCast(kShorts, sum), pairs));
#if HWY_ARCH_X86_64
    // Or the compiler would add the products up as a tree, for which there are too few registers.
    asm("" : "+v"(sum.raw));
#endif
    return sum;
  }
  static HWY_INLINE IntVec finish(IntVec sum) {
    return hn::WidenMulPairwiseAdd(kInts, hn::BitCast(kShorts, sum), hn::Set(kShorts, 1));
  }
};

#if HWY_TARGET <= HWY_AVX2
// Highway has no target for VNNI without the later extensions, so the instruction is spelled out.
struct SumsByVnni {
  static bool is_supported() {
    return (HWY_TARGET == HWY_AVX2 ? __builtin_cpu_supports("avxvnni") : __builtin_cpu_supports("avx512vnni")) != 0;
  }
  static HWY_INLINE IntVec start(IntVec code_sums) {
    return hn::WidenMulPairwiseAdd(kInts, hn::BitCast(kShorts, code_sums), hn::Set(kShorts, -kBias));
  }
  static HWY_INLINE IntVec add(IntVec a, IntVec w, IntVec sum) {
#if HWY_TARGET == HWY_AVX2
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum.raw) : "x"(a.raw), "x"(w.raw));
#else
    asm("vpdpbusd %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(w.raw));
#endif
    return sum;
  }
  static HWY_INLINE IntVec finish(IntVec sum) { return sum; }
};
#endif

template <typename Sums, int kRows>
HWY_INLINE void add_block(const ActivationBlock& a, const WeightBlock& w, Vec (&totals)[kRows][kPanelVectors]) {
  IntVec sums[kRows][kPanelVectors];
  HWY_UNROLL(2) for (int v = 0; v < kPanelVectors; ++v) {
    const IntVec start = Sums::start(hn::Load(kInts, w.offsets + v * kLanes));
    HWY_UNROLL(8) for (auto& row : sums) row[v] = start;
  }
  HWY_UNROLL(16) for (int64_t word = 0; word < kBlockWords; ++word) {
    const IntVec left = hn::Load(kInts, w.words[word]);
    const IntVec right = hn::Load(kInts, w.words[word] + kLanes);
    HWY_UNROLL(8) for (int row = 0; row < kRows; ++row) {
      const IntVec codes = hn::Set(kInts, a.words[row][word]);
      sums[row][0] = Sums::add(codes, left, sums[row][0]);
      sums[row][1] = Sums::add(codes, right, sums[row][1]);
    }
  }
  HWY_UNROLL(8) for (int row = 0; row < kRows; ++row) {
    HWY_UNROLL(2) for (int v = 0; v < kPanelVectors; ++v) {
      const Vec scale = hn::Mul(splat(a.scales[row]), hn::Load(kFloats, w.scales + v * kLanes));
      totals[row][v] = hn::MulAdd(hn::ConvertTo(kFloats, Sums::finish(sums[row][v])), scale, totals[row][v]);
    }
  }
}

template <typename Sums, int kRows>
HWY_NOINLINE HWY_FLATTEN void multiply_int8_rows(const ActivationBlock* a, const WeightBlock* w, int64_t blocks,
                                                 const TileTarget& target) {
  Vec totals[kRows][kPanelVectors];
  HWY_UNROLL(8) for (auto& row : totals) row[0] = row[1] = splat(0);
  target.prefetch<kRows>();
  for (int64_t block = 0; block < blocks; ++block) add_block<Sums>(a[block], w[block], totals);
  // A copy is not read again after each store.
  TileTarget(target).store(totals);
}

template <typename Sums>
HWY_INLINE auto kernel_for_rows(int64_t rows) {
  if (rows == 1) return &multiply_int8_rows<Sums, 1>;
  return rows <= kTileRows / 2 ? &multiply_int8_rows<Sums, kTileRows / 2> : &multiply_int8_rows<Sums, kTileRows>;
}

// A tile's rows by a panel, over so many blocks of each.
HWY_INLINE void multiply_int8_tile(const ActivationBlock* a, const WeightBlock* w, int64_t blocks,
                                   const TileTarget& target) {
#if HWY_TARGET <= HWY_AVX2
  if (SumsByVnni::is_supported()) return kernel_for_rows<SumsByVnni>(target.rows)(a, w, blocks, target);
#endif
  kernel_for_rows<SumsIn16Bits>(target.rows)(a, w, blocks, target);
}

}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
#endif
