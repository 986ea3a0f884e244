#include "ops/cpu.h"
#include "ops/int8.h"
#include "ops/tuned/panel_matmul.h"
#include "ops/tuned/tuned_kernels.h"

#ifndef SHARDTUNE_INT8_MATMULS
#define SHARDTUNE_INT8_MATMULS
namespace shardtune::ops::tuned {

// Those of one instruction set, which decides how a rounded weight is laid out.
struct Int8Matmuls {
  bool need_amx;
  void (*multiply)(const MatmulCall& call, Scratch& shared, Scratch& per_thread);
  void (*round_ahead)(const Operand& b, const Matrix& words);
  void (*multiply_by_rounded)(const MatmulCall& call, const Matrix& words, Scratch& shared, Scratch& per_thread);
};

}  // namespace shardtune::ops::tuned
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/tuned/int8_matmul.cc"
#include <hwy/foreach_target.h>

#include "ops/tuned/fp32_strip-inl.h"
#include "ops/tuned/int8_rounding-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {
namespace {

constexpr int64_t kMostBlocks = 16;  // Along the depth at a time.
constexpr int64_t kMostCols = 512;
constexpr int64_t kGroupRows = kOnAmx ? 96 : 24;  // Whole tiles of both kinds.

// Half of the smallest second-level cache.
constexpr int64_t kCachedBlocks = (256 << 10) / sizeof(WeightBlock);

struct ThreadScratch {
  WeightBlock panels[kCachedBlocks];
  float additions[BlockAdditions::floats_for(kMostCols)];
};

void multiply_block(const MatmulCall& call, const ActivationBlock* activations, Span rows, Span cols,
                    int64_t depth_parts, ThreadScratch& scratch) {
  const int64_t all_blocks = ceil_div(call.a.cols(), int8::kBlock);
  const BlockAdditions additions(call, cols, scratch.additions);
  [[maybe_unused]] const TileRegisters registers;
  for (int64_t part = 0; part < depth_parts; ++part) {
    const Span depth = part_of(call.a.cols(), int8::kBlock, depth_parts, part);
    const int64_t blocks = ceil_div(depth.count, int8::kBlock);
    round_panels(call.b, depth, cols, scratch.panels);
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
void round_ahead(const Operand& b, const Matrix& words) {
  const int64_t blocks = ceil_div(b.rows(), int8::kBlock);
  parallel_ranges(b.cols(), kPanelCols, [&](int64_t begin, int64_t end) {
    round_panels(b, {0, b.rows()}, {begin, end - begin}, words.row<WeightBlock>(0) + begin / kPanelCols * blocks);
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
      multiply_int8_tile(left, weights, blocks.count, target);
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
    [[maybe_unused]] const TileRegisters registers;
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

Int8Matmuls matmuls() { return {kOnAmx, multiply, round_ahead, multiply_by_rounded}; }

}  // namespace
}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtune::ops::tuned {
namespace {

HWY_EXPORT(matmuls);

Int8Matmuls usable_matmuls() {
  const Int8Matmuls best = HWY_DYNAMIC_DISPATCH(matmuls)();
#if HWY_TARGETS & HWY_AVX3_SPR
  // An old Linux or a hypervisor may withhold it. There is still VNNI.
  if (best.need_amx && !has_amx()) return N_AVX3::matmuls();
#endif
  return best;
}

}  // namespace

void multiply_in_int8_panels(const MatmulCall& call, Scratch& shared, Scratch& per_thread) {
  usable_matmuls().multiply(call, shared, per_thread);
}

void TunedKernels::round_to_int8(Operand weight, Matrix words) {
  expect(words.contiguous() && words.rows == int8::kept_rows(weight.cols()) &&
             words.cols == int8::kept_words(weight.rows()),
         "words in the shape of the rounded weight");
  usable_matmuls().round_ahead(weight, words);
}

void TunedKernels::multiply_by_int8(const WeightMatmul& call, Matrix words) {
  const Matrix& out = call.out;
  expect(call.in.type == DType::kF32 && out.type == DType::kF32, "fp32 activations to round to 8 bits");
  expect(call.in.rows == out.rows && words.rows >= out.cols && words.cols == int8::kept_words(call.in.cols),
         "shapes that can be multiplied");
  if (out.size() == 0) return;
  const MatmulCall panels{call.in, call.weight, out, call.write, 1, fusable_additions(call)};
  usable_matmuls().multiply_by_rounded(panels, words, partial_sums_, per_thread_);
  for (const ThinMatmul& thin : call.additions.subspan(panels.additions.size()))
    matmul(thin.a, thin.b, thin.part_of(out), Write::kAdd, thin.scale);
}

}  // namespace shardtune::ops::tuned
#endif
