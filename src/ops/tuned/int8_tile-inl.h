// The innermost loop of a matmul in 8 bits. Highway compiles this once per instruction set, so the guard toggles.
#if defined(SHARDTUNE_INT8_TILE_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDTUNE_INT8_TILE_INL_H
#undef SHARDTUNE_INT8_TILE_INL_H
#else
#define SHARDTUNE_INT8_TILE_INL_H
#endif

#include "ops/int8.h"
#include "ops/tuned/panel-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {

using Ints = hn::RebindToSigned<Floats>;
using IntVec = hn::Vec<Ints>;
constexpr Ints kInts;
constexpr hn::Repartition<int16_t, Floats> kShorts;
constexpr hn::Repartition<int8_t, Floats> kBytes;
constexpr hn::Repartition<uint8_t, Floats> kUnsignedBytes;

// AVX-512 has 32 registers, and the narrower sets 16.
constexpr int64_t kTileRows = kLanes == 16 ? 8 : kLanes == 8 ? 6 : 4;
constexpr int64_t kBlockWords = int8::kBlock / 4;
// The instructions take one operand unsigned, so this is added to the activations' codes.
constexpr int16_t kBias = 128;

// One block of a tile's rows. A word is four codes.
struct ActivationBlock {
  int32_t words[kTileRows][kBlockWords];
  float scales[kTileRows];
};

// One block of a panel's columns.
struct alignas(kLineBytes) WeightBlock {
  int32_t words[kBlockWords][kPanelCols];
  int32_t sums[kPanelCols];  // Of each half's codes, in 16 bits. They take the activations' bias out again.
  float scales[kPanelCols];
};

static_assert(sizeof(WeightBlock) == kPanelCols * int8::kKeptBlockWords * 4 &&
              int8::kOutputsTogether % kPanelCols == 0);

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
    const IntVec start = Sums::start(hn::Load(kInts, w.sums + v * kLanes));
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
HWY_NOINLINE HWY_FLATTEN void multiply_int8_tile(const ActivationBlock* a, const WeightBlock* w, int64_t blocks,
                                                 const TileTarget& target) {
  Vec totals[kRows][kPanelVectors];
  HWY_UNROLL(8) for (auto& row : totals) row[0] = row[1] = splat(0);
  target.prefetch<kRows>();
  for (int64_t block = 0; block < blocks; ++block) add_block<Sums>(a[block], w[block], totals);
  // A copy is not read again after each store.
  TileTarget(target).store(totals);
}

// A tile's rows by a panel, over so many blocks of each.
using TileKernel = void (*)(const ActivationBlock* a, const WeightBlock* w, int64_t blocks, const TileTarget& target);

template <typename Sums>
TileKernel tile_kernel_with(int64_t rows) {
  if (rows == 1) return multiply_int8_tile<Sums, 1>;
  return rows <= kTileRows / 2 ? multiply_int8_tile<Sums, kTileRows / 2> : multiply_int8_tile<Sums, kTileRows>;
}

// For a tile of which only the first `rows` count.
inline TileKernel tile_kernel(int64_t rows) {
#if HWY_TARGET <= HWY_AVX2
  if (SumsByVnni::is_supported()) return tile_kernel_with<SumsByVnni>(rows);
#endif
  return tile_kernel_with<SumsIn16Bits>(rows);
}

}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
