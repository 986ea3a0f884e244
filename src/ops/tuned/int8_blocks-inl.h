// How operands lie in memory once they are rounded to 8 bits. Highway compiles this once per instruction set, so the
// guard toggles.
#if defined(SHARDTUNE_INT8_BLOCKS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDTUNE_INT8_BLOCKS_INL_H
#undef SHARDTUNE_INT8_BLOCKS_INL_H
#else
#define SHARDTUNE_INT8_BLOCKS_INL_H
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

constexpr bool kOnAmx = HWY_TARGET == HWY_AVX3_SPR;
// Two of AMX's tiles. Otherwise AVX-512 has 32 registers, and the narrower sets 16.
constexpr int64_t kTileRows = kOnAmx ? 32 : kLanes == 16 ? 8 : kLanes == 8 ? 6 : 4;
constexpr int64_t kBlockWords = int8::kBlock / 4;
// The instructions take one operand unsigned, so this is added to the activations' codes. For AMX it is added to both.
constexpr int16_t kBias = 128;

// One block of a tile's rows. A word is four codes.
struct alignas(kOnAmx ? kLineBytes : sizeof(float)) ActivationBlock {
  int32_t words[kTileRows][kBlockWords];
  float scales[kTileRows];
#if HWY_TARGET == HWY_AVX3_SPR
  float offsets[kTileRows];  // They take the weights' bias out again.
#endif
};

// One block of a panel's columns.
struct alignas(kLineBytes) WeightBlock {
  int32_t words[kBlockWords][kPanelCols];
  int32_t offsets[kPanelCols];  // They take the activations' bias out again.
  float scales[kPanelCols];
};

static_assert(sizeof(WeightBlock) == kPanelCols * int8::kKeptBlockWords * 4 &&
              int8::kOutputsTogether % kPanelCols == 0);

}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
