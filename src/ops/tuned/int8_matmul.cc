#include <bit>

#include "ops/int8.h"
#include "ops/tuned/panel_matmul.h"
#include "ops/tuned/tuned_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/tuned/int8_matmul.cc"
#include <hwy/foreach_target.h>

#include "ops/tuned/fp32_strip-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {
namespace {

using Ints = hn::RebindToSigned<Floats>;
using IntVec = hn::Vec<Ints>;
constexpr Ints kInts;

// AVX-512 has 32 registers, and the narrower sets 16.
constexpr int64_t kTileRows = kLanes == 16 ? 8 : 3;
constexpr int64_t kBlockWords = int8::kBlock / 4;
// The instructions take one operand unsigned, so this is added to the activations' codes.
constexpr int32_t kBias = 128;
constexpr int64_t kMostBlocks = 16;  // Along the depth at a time.
constexpr int64_t kMostCols = 512;
constexpr int64_t kGroupRows = 24;  // Whole tiles of both kinds.

// One block of a tile's rows. A word is four codes.
struct ActivationBlock {
  int32_t words[kTileRows][kBlockWords];
  float scales[kTileRows];
};

// One block of a panel's columns.
struct alignas(kLineBytes) WeightBlock {
  int32_t words[kBlockWords][kPanelCols];
  int32_t unbias[kPanelCols];  // What takes the activations' bias out of a sum again.
  float scales[kPanelCols];
};

static_assert(sizeof(WeightBlock) == kPanelCols * int8::kKeptBlockWords * 4 &&
              int8::kOutputsTogether % kPanelCols == 0);

// Half of the smallest second-level cache.
constexpr int64_t kCachedBlocks = (256 << 10) / sizeof(WeightBlock);

struct ThreadScratch {
  WeightBlock panels[kCachedBlocks];
  float unrounded[int8::kBlock * std::max(kMostCols, kMostBlocks* kPanelCols)];
  float additions[BlockAdditions::floats_for(kMostCols)];
};

// Of magnitudes, by their bits. Unlike Max it keeps a NaN, which then reaches the result through the scale.
HWY_INLINE IntVec larger(IntVec extent, Vec magnitude) { return hn::Max(extent, hn::BitCast(kInts, magnitude)); }
HWY_INLINE IntVec least_extent() { return hn::BitCast(kInts, splat(int8::kLeastExtent)); }

// Returns the scale.
HWY_INLINE float round_activations(const float* values, int32_t* words) {
  IntVec extents = least_extent();
  HWY_UNROLL(16) for (int64_t k = 0; k < int8::kBlock; k += kLanes) {
    extents = larger(extents, hn::Abs(hn::LoadU(kFloats, values + k)));
  }
  const auto extent = std::bit_cast<float>(hn::ReduceMax(kInts, extents));
  const Vec factor = splat(int8::kActivationLimit / extent);
  const hn::Repartition<int16_t, Floats> shorts;
  const hn::Repartition<int8_t, Floats> bytes;
  const auto codes = [&](int64_t k)
                         HWY_ATTR { return hn::NearestInt(hn::Mul(hn::LoadU(kFloats, values + k), factor)); };
  HWY_UNROLL(4) for (int64_t k = 0; k < int8::kBlock; k += 4 * kLanes) {
    const auto narrow =
        hn::OrderedDemote2To(bytes, hn::OrderedDemote2To(shorts, codes(k), codes(k + kLanes)),
                             hn::OrderedDemote2To(shorts, codes(k + 2 * kLanes), codes(k + 3 * kLanes)));
    hn::StoreU(hn::BitCast(kInts, hn::Xor(narrow, hn::Set(bytes, -kBias))), kInts, words + k / 4);
  }
  return extent / int8::kActivationLimit;
}

// The rows of a tile past the end of `rows` repeat its last.
void round_tile(const Matrix& rows, ActivationBlock* blocks) {
  const int64_t whole = rows.cols / int8::kBlock;
  for (int64_t row = 0; row < kTileRows; ++row) {
    const float* values = rows.row<float>(std::min(row, rows.rows - 1));
    for (int64_t block = 0; block < whole; ++block, values += int8::kBlock) {
      prefetch_bytes(values + kTileRows * rows.stride, int8::kBlock * sizeof(float));
      blocks[block].scales[row] = round_activations(values, blocks[block].words[row]);
    }
    if (rows.cols % int8::kBlock == 0) continue;
    float padded[int8::kBlock] = {};
    std::copy_n(values, rows.cols % int8::kBlock, padded);
    blocks[whole].scales[row] = round_activations(padded, blocks[whole].words[row]);
  }
}

// `panel` is [int8::kBlock, kPanelCols].
HWY_INLINE void round_weights(const float* panel, WeightBlock& block) {
  for (int64_t lane = 0; lane < kPanelCols; lane += kLanes) {
    const auto weight = [&](int64_t k) HWY_ATTR { return hn::Load(kFloats, panel + k * kPanelCols + lane); };
    IntVec extents = least_extent();
    for (int64_t eight = 0; eight < int8::kBlock; eight += 8) {
      HWY_UNROLL(2) for (int64_t k = eight; k < eight + 4; k += 2) {
        const Vec a = weight(k);
        const Vec b = weight(k + 1);
        const Vec c = weight(k + 4);
        const Vec d = weight(k + 5);
        const Vec magnitudes = hn::Add(hn::Add(hn::Abs(a), hn::Abs(b)), hn::Add(hn::Abs(c), hn::Abs(d)));
        const Vec sum = hn::Add(hn::Add(a, b), hn::Add(c, d));
        extents = larger(extents, hn::Abs(hn::Mul(hn::Add(magnitudes, hn::Abs(sum)), splat(0.5F))));
      }
    }
    const Vec extent = hn::BitCast(kFloats, extents);
    const Vec factor = hn::Div(splat(int8::kWeightLimit), extent);
    IntVec sum = hn::Zero(kInts);
    const auto code = [&](int64_t k) HWY_ATTR {
      const IntVec rounded = hn::NearestInt(hn::Mul(weight(k), factor));
      sum = hn::Add(sum, rounded);
      return hn::And(rounded, hn::Set(kInts, 0xff));
    };
    for (int64_t k = 0; k < int8::kBlock; k += 4) {
      const IntVec low = hn::Or(code(k), hn::ShiftLeft<8>(code(k + 1)));
      const IntVec high = hn::Or(hn::ShiftLeft<16>(code(k + 2)), hn::ShiftLeft<24>(code(k + 3)));
      hn::Store(hn::Or(low, high), kInts, block.words[k / 4] + lane);
    }
    hn::Store(hn::Mul(sum, hn::Set(kInts, -kBias)), kInts, block.unbias + lane);
    hn::Store(hn::Div(extent, splat(int8::kWeightLimit)), kFloats, block.scales + lane);
  }
}

// Adds the eight products of two words of activations and two of weights.
HWY_INLINE IntVec add_products(IntVec a0, IntVec a1, IntVec w0, IntVec w1, IntVec sum) {
  const hn::Repartition<uint8_t, Floats> activations;
  const hn::Repartition<int8_t, Floats> weights;
#if HWY_TARGET <= HWY_AVX3_DL
  sum = hn::SumOfMulQuadAccumulate(kInts, hn::BitCast(activations, a0), hn::BitCast(weights, w0), sum);
  return hn::SumOfMulQuadAccumulate(kInts, hn::BitCast(activations, a1), hn::BitCast(weights, w1), sum);
#else
  const hn::Repartition<int16_t, Floats> shorts;
  const auto fours =
      hn::Add(hn::SatWidenMulPairwiseAdd(shorts, hn::BitCast(activations, a0), hn::BitCast(weights, w0)),
              hn::SatWidenMulPairwiseAdd(shorts, hn::BitCast(activations, a1), hn::BitCast(weights, w1)));
  return hn::Add(sum, hn::WidenMulPairwiseAdd(kInts, fours, hn::Set(shorts, 1)));
#endif
}

template <int kRows = kTileRows>
HWY_NOINLINE void multiply_int8_tile(const ActivationBlock* a, const WeightBlock* w, int64_t blocks,
                                     const TileTarget& target) {
  Vec totals[kRows][kPanelVectors];
  HWY_UNROLL(8) for (auto& row : totals) row[0] = row[1] = splat(0);
  target.prefetch<kRows>();
  for (const ActivationBlock* const end = a + blocks; a < end; ++a, ++w) {
    IntVec sums[kRows][kPanelVectors];
    HWY_UNROLL(8) for (auto& row : sums) {
      HWY_UNROLL(2) for (int v = 0; v < kPanelVectors; ++v) row[v] = hn::Load(kInts, w->unbias + v * kLanes);
    }
    HWY_UNROLL(2) for (int64_t word = 0; word < kBlockWords; word += 2) {
      HWY_UNROLL(8) for (int row = 0; row < kRows; ++row) {
        const IntVec a0 = hn::Set(kInts, a->words[row][word]);
        const IntVec a1 = hn::Set(kInts, a->words[row][word + 1]);
        HWY_UNROLL(2) for (int v = 0; v < kPanelVectors; ++v) {
          sums[row][v] = add_products(a0, a1, hn::Load(kInts, w->words[word] + v * kLanes),
                                      hn::Load(kInts, w->words[word + 1] + v * kLanes), sums[row][v]);
        }
      }
    }
    HWY_UNROLL(8) for (int row = 0; row < kRows; ++row) {
      HWY_UNROLL(2) for (int v = 0; v < kPanelVectors; ++v) {
        const Vec scale = hn::Mul(splat(a->scales[row]), hn::Load(kFloats, w->scales + v * kLanes));
        totals[row][v] = hn::MulAdd(hn::ConvertTo(kFloats, sums[row][v]), scale, totals[row][v]);
      }
    }
  }
  target.store(totals);
}

// Leaves the blocks of each panel together.
void round_panels(const Operand& b, Span depth, Span cols, float* unrounded, WeightBlock* panels) {
  const int64_t blocks = ceil_div(depth.count, int8::kBlock);
  // A piece at a time, which is long in the direction in which `b` lies in memory and still fits the nearest cache.
  const int64_t piece_blocks = b.transposed ? blocks : 1;
  const int64_t piece_cols = b.transposed ? kPanelCols : cols.count;
  for (int64_t col = 0; col < cols.count; col += piece_cols) {
    for (int64_t block = 0; block < blocks; block += piece_blocks) {
      const int64_t first = depth.first + block * int8::kBlock;
      const Span piece{cols.first + col, std::min(piece_cols, cols.count - col)};
      const int64_t padded_depth = piece_blocks * int8::kBlock;
      pack_panels(b, {first, std::min(padded_depth, depth.end() - first)}, piece, padded_depth, unrounded);
      for (int64_t i = 0; i < piece_blocks * ceil_div(piece.count, kPanelCols); ++i) {
        round_weights(unrounded + i * int8::kBlock * kPanelCols,
                      panels[(col / kPanelCols + i / piece_blocks) * blocks + block + i % piece_blocks]);
      }
    }
  }
}

void multiply_block(const MatmulCall& call, const ActivationBlock* activations, Span rows, Span cols,
                    int64_t depth_parts, ThreadScratch& scratch) {
  const int64_t all_blocks = ceil_div(call.a.cols(), int8::kBlock);
  const BlockAdditions additions(call, cols, scratch.additions);
  for (int64_t part = 0; part < depth_parts; ++part) {
    const Span depth = part_of(call.a.cols(), int8::kBlock, depth_parts, part);
    const int64_t blocks = ceil_div(depth.count, int8::kBlock);
    round_panels(call.b, depth, cols, scratch.unrounded, scratch.panels);
    for (int64_t first = rows.first; first < rows.end(); first += kGroupRows) {
      const Span group{first, std::min(kGroupRows, rows.end() - first)};
      for (int64_t row = first; row < group.end(); row += kTileRows) {
        const ActivationBlock* const tile = activations + row / kTileRows * all_blocks + depth.first / int8::kBlock;
        for (int64_t panel = 0, col = 0; col < cols.count; ++panel, col += kPanelCols) {
          if (panel < blocks) prefetch_bytes(tile + all_blocks + panel, sizeof(ActivationBlock));
          multiply_int8_tile(tile, scratch.panels + panel * blocks, blocks,
                             {call.out.row<float>(row) + cols.first + col, call.out.stride, rows.end() - row,
                              cols.count - col, part == 0 ? call.write : Write::kAdd, call.scale});
        }
      }
      if (part + 1 == depth_parts) additions.add_to(group);
    }
  }
}

// The blocks of each tile lie together.
const ActivationBlock* round_tiles(const Matrix& a, Scratch& shared) {
  const int64_t blocks = ceil_div(a.cols, int8::kBlock);
  const int64_t tiles = ceil_div(a.rows, kTileRows);
  auto* const activations = shared.get<ActivationBlock>(tiles * blocks);
  parallel_rows(tiles, kTileRows * a.cols, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin * kTileRows; row < end * kTileRows; row += kTileRows) {
      round_tile(a.row_range(row, std::min(kTileRows, a.rows - row)), activations + row / kTileRows * blocks);
    }
  });
  return activations;
}

void multiply(const MatmulCall& call, Scratch& shared, Scratch& per_thread) {
  const ActivationBlock* const activations = round_tiles(call.a.matrix, shared);
  const int64_t blocks = ceil_div(call.a.cols(), int8::kBlock);
  const int64_t depth_parts = ceil_div(blocks, kMostBlocks);
  const int64_t most_panels = kCachedBlocks / ceil_div(blocks, depth_parts);
  auto* const scratch = per_thread.get<ThreadScratch>(thread_count());
  parallel_blocks(call.out, kTileRows, kPanelCols, std::min(most_panels * kPanelCols, kMostCols),
                  [&](Span rows, Span cols) {
                    multiply_block(call, activations, rows, cols, depth_parts, scratch[thread_index()]);
                  });
}

// A weight that is rounded ahead is its panels one after the other, each with all its blocks.
void round_ahead(const Operand& b, const Matrix& words, Scratch& per_thread) {
  const int64_t all_blocks = ceil_div(b.rows(), int8::kBlock);
  auto* const scratch = per_thread.get<ThreadScratch>(thread_count());
  parallel_ranges(b.cols(), kPanelCols, [&](int64_t begin, int64_t end) {
    WeightBlock* const panel = words.row<WeightBlock>(0) + begin / kPanelCols * all_blocks;
    for (int64_t k = 0; k < b.rows(); k += kMostBlocks * int8::kBlock) {
      round_panels(b, {k, std::min(kMostBlocks * int8::kBlock, b.rows() - k)}, {begin, end - begin},
                   scratch[thread_index()].unrounded, panel + k / int8::kBlock);
    }
  });
}

// A group of rows by one panel, summed in the same parts as `multiply_block` does.
void multiply_by_panel(const MatmulCall& call, const ActivationBlock* activations, const WeightBlock* panel, Span group,
                       Span cols) {
  const int64_t all_blocks = ceil_div(call.a.cols(), int8::kBlock);
  const int64_t depth_parts = ceil_div(all_blocks, kMostBlocks);
  const int64_t tiles = ceil_div(group.count, kTileRows);
  for (int64_t part = 0; part < depth_parts; ++part) {
    const Span blocks = part_of(all_blocks, 1, depth_parts, part);
    const WeightBlock* const weights = panel + blocks.first;
    for (int64_t tile = 0, row = group.first; tile < tiles; ++tile, row += kTileRows) {
      // The memory would otherwise idle while all but the first tile find their weights in the cache.
      if (tile > 0) {
        const Span ahead = part_of(blocks.count, 1, tiles - 1, tile - 1);
        prefetch_bytes(weights + blocks.count + ahead.first, ahead.count * int64_t{sizeof(WeightBlock)});
      }
      const TileTarget target{call.out.row<float>(row) + cols.first, call.out.stride, group.end() - row, cols.count,
                              part == 0 ? call.write : Write::kAdd,  call.scale};
      const ActivationBlock* const left = activations + row / kTileRows * all_blocks + blocks.first;
      (target.rows == 1 ? multiply_int8_tile<1> : multiply_int8_tile<>)(left, weights, blocks.count, target);
    }
  }
}

void multiply_by_rounded(const MatmulCall& call, const Matrix& words, Scratch& shared, Scratch& per_thread) {
  const ActivationBlock* const activations = round_tiles(call.a.matrix, shared);
  const int64_t all_blocks = ceil_div(call.a.cols(), int8::kBlock);
  auto* const scratch = per_thread.get<ThreadScratch>(thread_count());
  const int64_t most_cols = std::min(kCachedBlocks / all_blocks * kPanelCols, kMostCols);
  parallel_blocks(call.out, kTileRows, kPanelCols, most_cols, [&](Span rows, Span cols) {
    const BlockAdditions additions(call, cols, scratch[thread_index()].additions);
    for (int64_t first = rows.first; first < rows.end(); first += kGroupRows) {
      const Span group{first, std::min(kGroupRows, rows.end() - first)};
      for (int64_t col = cols.first; col < cols.end(); col += kPanelCols) {
        multiply_by_panel(call, activations, words.row<WeightBlock>(0) + col / kPanelCols * all_blocks, group,
                          {col, cols.end() - col});
      }
      additions.add_to(group);
    }
  });
}

}  // namespace
}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtune::ops::tuned {

HWY_EXPORT(multiply);
HWY_EXPORT(round_ahead);
HWY_EXPORT(multiply_by_rounded);

void multiply_in_int8_panels(const MatmulCall& call, Scratch& shared, Scratch& per_thread) {
  HWY_DYNAMIC_DISPATCH(multiply)(call, shared, per_thread);
}

void TunedKernels::round_to_int8(Operand weight, Matrix words) {
  expect(words.contiguous() && words.rows == int8::kept_rows(weight.cols()) &&
             words.cols == int8::kept_words(weight.rows()),
         "words in the shape of the rounded weight");
  HWY_DYNAMIC_DISPATCH(round_ahead)(weight, words, per_thread_);
}

void TunedKernels::multiply_by_int8(const WeightMatmul& call, Matrix words) {
  const Matrix& out = call.out;
  expect(call.in.type == DType::kF32 && out.type == DType::kF32, "fp32 activations to round to 8 bits");
  expect(call.in.rows == out.rows && words.rows >= out.cols && words.cols == int8::kept_words(call.in.cols),
         "shapes that can be multiplied");
  if (out.size() == 0) return;
  const MatmulCall panels{call.in, call.weight, out, call.write, 1, fusable_additions(call)};
  HWY_DYNAMIC_DISPATCH(multiply_by_rounded)(panels, words, partial_sums_, per_thread_);
  for (const ThinMatmul& thin : call.additions.subspan(panels.additions.size()))
    matmul(thin.a, thin.b, thin.part_of(out), Write::kAdd, thin.scale);
}

}  // namespace shardtune::ops::tuned
#endif
