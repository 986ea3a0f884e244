#include "ops/tuned/bf16_matmul.h"

#include <vector>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/tuned/bf16_matmul.cc"
#include <hwy/foreach_target.h>

#include "ops/tuned/bf16_packing-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {
namespace {

using namespace bf16;

// A block's panels take half of the second-level cache: 480 KiB with AVX-512.
constexpr int64_t kBlockCols = 10 * kPanelCols;
// The panels of a packed weight may all fall into the same sets of that cache, which has eight ways.
constexpr int64_t kPackedBlockCols = 4 * kPanelCols;
// A block's sums wait in scratch memory from one part of the depth to the next.
constexpr int64_t kBlockRows = 1056;
constexpr int64_t kLineValues = kLineBytes / 2;
constexpr int64_t kAdditionSteps = 96;  // Of all additions together.

struct ThreadScratch {
  float band[(kHasDot ? 1 : 2) * kBandFloats];
  float panels[kMostSteps * kBlockCols];
  float additions[kAdditionSteps * kBlockCols];
  float sums[kBlockRows * kBlockCols];
};
static_assert(sizeof(ThreadScratch) <= kBf16ThreadBytes);

int64_t depth_parts(int64_t depth) { return ceil_div(depth, 2 * kMostSteps); }
Span depth_part(int64_t depth, int64_t part) { return part_of(depth, kLineValues, depth_parts(depth), part); }

Panels packed_panels(const Matrix& words, Span depth, Span cols) {
  return {words.row<float>(cols.first) + depth.first / 2 * kPanelCols, depth.count / 2, words.cols * kPanelCols};
}

Matrix floats_at(float* corner, int64_t rows, int64_t cols, int64_t stride) {
  return {reinterpret_cast<std::byte*>(corner), DType::kF32, Place::kHost, rows, cols, stride};
}

// Some rows and columns of a result, which one thread computes.
struct Block {
  int64_t parts() const { return depth_parts(call->a.cols()); }
  Span depth_of(int64_t part) const { return depth_part(call->a.cols(), part); }

  // The memory from which a part reads the right operand.
  Matrix right_operand_of(int64_t part) const {
    if (!call->panels) return stored_part(call->b, depth_of(part), cols);
    const Panels own = packed_panels(call->panels, depth_of(part), cols);
    return floats_at(own.first, cols.count / kPanelCols, own.steps * kPanelCols, own.pitch);
  }

  const MatmulCall* call;
  Span rows;
  Span cols;
};

void write_sums(const Matrix& sums, const Matrix& out, Write write) {
  with_activation_type(out.type, [&]<typename T>(T) HWY_ATTR {
    for (int64_t row = 0; row < out.rows; ++row) {
      const float* const from = sums.row<float>(row);
      T* const to = out.row<T>(row);
      each_vector(out.cols, [=](auto at) HWY_ATTR { put(at, at.load(from), to, write); });
    }
  });
}

// A block's product over one part of the depth. The last part makes the additions too, and writes the result.
class BlockPart {
 public:
  BlockPart(const Block& block, int64_t part, ThreadScratch& scratch)
      : call_(*block.call),
        rows_(block.rows),
        cols_(block.cols),
        depth_(block.depth_of(part)),
        is_last_(depth_.end() == call_.a.cols()),
        scratch_(scratch),
        panels_(call_.panels ? packed_panels(call_.panels, depth_, cols_) : panels_in(scratch.panels, depth_.count)) {
    if (!call_.panels) pack_pair_panels(call_.b, depth_, cols_, scratch_.band, panels_);
    for_each_addition([&](const ThinMatmul& thin, Span cols, const Panels& panels) {
      pack_pair_panels(thin.b, {0, thin.a.cols}, {cols.first - thin.first_column, cols.count}, scratch_.band, panels);
    });
  }

  // Meanwhile prefetches `later`, from which this thread is likely to pack its next panels.
  void multiply(const Matrix& later) const {
    const int64_t later_rows = ceil_div(later.rows, ceil_div(rows_.count, kTileRows));
    for (int64_t index = 0; strip_at(index).count > 0; ++index) {
      Lookahead ahead = lookahead_for(index + 1);
      const Span share = clipped({index * later_rows, later_rows}, later.rows);
      ahead.add(later.row_range(share.first, share.count));
      multiply_strip_at(index, ahead);
    }
  }

 private:
  static Span clipped(Span span, int64_t end) {
    const int64_t first = std::min(span.first, end);
    return {first, std::min(span.end(), end) - first};
  }

  Span strip_at(int64_t index, int64_t strips = 1) const {
    return clipped({rows_.first + index * kTileRows, strips * kTileRows}, rows_.end());
  }

  bool is_whole_depth() const { return is_last_ && depth_.first == 0; }

  Matrix sums_of(Span strip) const {
    const int64_t stride = round_up(cols_.count, kPanelCols);
    float* const corner = scratch_.sums + (is_whole_depth() ? 0 : (strip.first - rows_.first) * stride);
    return floats_at(corner, strip.count, cols_.count, stride);
  }

  // Calls body(addition, its columns in this block, their panels).
  template <typename Body>
  void for_each_addition(const Body& body) const {
    if (!is_last_) return;
    float* memory = scratch_.additions;
    for (const ThinMatmul& thin : call_.additions) {
      const int64_t first = std::max(cols_.first, thin.first_column);
      const Span cols = clipped({first, thin.first_column + thin.b.cols() - first}, cols_.end());
      if (cols.count <= 0) continue;
      body(thin, cols, panels_in(memory, thin.a.cols));
      memory += steps_for(thin.a.cols) * round_up(cols.count, kPanelCols);
    }
  }

  Lookahead lookahead_for(int64_t index) const {
    Lookahead ahead;
    const Span strip = strip_at(index);
    if (strip.count == 0) return ahead;
    if (!call_.a.transposed) {
      ahead.add(stored_part(call_.a, strip, depth_));
    } else {
      // Each strip of a band fetches its share of the next band.
      const Span share = part_of(depth_.count, 1, kBandStrips, (index - 1) % kBandStrips);
      ahead.add(stored_part(call_.a, strip_at(round_up(index, kBandStrips), kBandStrips),
                            {depth_.first + share.first, share.count}));
    }
    if (!is_whole_depth()) ahead.add(sums_of(strip));
    if (is_last_) ahead.add(stored_part(call_.out, strip, cols_));
    return ahead;
  }

  void multiply_strip_at(int64_t index, Lookahead& ahead) const {
    const Span strip = strip_at(index);
    const Matrix sums = sums_of(strip);
    const auto target = [&](Span cols, Write write, float scale) {
      return Sums{sums.row<float>(0) + (cols.first - cols_.first), sums.stride, strip.count, cols.count, write, scale};
    };
    const Sums all = target(cols_, depth_.first == 0 ? Write::kOverwrite : Write::kAdd, call_.scale);
    float* const band = scratch_.band;
    if (call_.a.transposed) {
      if (index % kBandStrips == 0) {
        pack_band(stored_part(call_.a, {strip.first, call_.a.rows() - strip.first}, depth_),
                  strip_at(index, kBandStrips).count, band);
      }
      multiply_strip<StepByStep>(band + index % kBandStrips * kStripFloats, panels_, all, ahead);
    } else {
      pack_strip(stored_part(call_.a, strip, depth_), band);
      multiply_strip<RowByRow>(band, panels_, all, ahead);
    }
    for_each_addition([&](const ThinMatmul& thin, Span cols, const Panels& panels) {
      pack_strip(thin.a.row_range(strip.first, strip.count), band);
      multiply_strip<RowByRow>(band, panels, target(cols, Write::kAdd, thin.scale), ahead);
    });
    if (is_last_) write_sums(sums, stored_part(call_.out, strip, cols_), call_.write);
  }

  const MatmulCall& call_;
  Span rows_;
  Span cols_;
  Span depth_;
  bool is_last_;
  ThreadScratch& scratch_;
  Panels panels_;
};

// Cuts a result into equally many blocks for each of `threads`, in the way that leaves the slowest the least work.
void add_blocks(const MatmulCall& call, int64_t threads, std::vector<Block>& blocks) {
  // Packing a row of the left operand takes as long as multiplying it by so many columns, and the reverse.
  constexpr int64_t kRowCost = 8;
  constexpr int64_t kColumnCost = 24;
  const Matrix& out = call.out;
  const int64_t most_cols = call.panels ? kPackedBlockCols : kBlockCols;
  int64_t row_parts = 0;
  int64_t col_parts = 0;
  int64_t least = 0;
  for (int64_t across = 1; across <= threads; ++across) {
    if (threads % across != 0) continue;
    const int64_t tall = round_up(ceil_div(out.rows, kBlockRows), across);
    const int64_t wide = round_up(ceil_div(out.cols, most_cols), threads / across);
    const int64_t rows = round_up(ceil_div(out.rows, tall), kTileRows);
    const int64_t cols = round_up(ceil_div(out.cols, threads / across), kPanelCols);
    const int64_t cost = tall / across * (cols * (rows + kColumnCost) + wide * across / threads * rows * kRowCost);
    if (across > 1 && cost >= least) continue;
    row_parts = tall;
    col_parts = wide;
    least = cost;
  }
  for (int64_t i = 0; i < row_parts * col_parts; ++i) {
    const Block block{&call, part_of(out.rows, kTileRows, row_parts, i % row_parts),
                      part_of(out.cols, kPanelCols, col_parts, i / row_parts)};
    if (block.rows.count > 0 && block.cols.count > 0) blocks.push_back(block);
  }
}

void multiply(std::span<const MatmulCall> calls, Scratch& per_thread) {
  const int64_t threads = thread_count();
  std::vector<Block> blocks;
  // Calls differ in size, so each thread gets a few blocks, and the largest first.
  for (const MatmulCall& call : calls)
    add_blocks(call, calls.size() == 1 ? threads : ceil_div(2 * threads, std::ssize(calls)), blocks);
  if (calls.size() > 1) {
    std::ranges::stable_sort(blocks, std::greater(),
                             [](const Block& block) { return block.rows.count * block.call->a.cols(); });
  }
  auto* const scratch = per_thread.get<ThreadScratch>(threads);
  parallel_tasks(std::ssize(blocks), [&](int64_t task) {
    const Block& block = blocks[task];
    const Matrix after = task + threads < std::ssize(blocks) ? blocks[task + threads].right_operand_of(0) : Matrix();
    for (int64_t part = 0; part < block.parts(); ++part) {
      BlockPart(block, part, scratch[thread_index()])
          .multiply(part + 1 < block.parts() ? block.right_operand_of(part + 1) : after);
    }
  });
}

void pack_ahead(const Matrix& weight, const Matrix& words) {
  parallel_ranges(weight.rows, kBlockCols, [&](int64_t begin, int64_t end) {
    HWY_ALIGN float room[kLanes * RowByRow::kRowPitch];
    const Span cols{begin, end - begin};
    for (int64_t part = 0; part < depth_parts(weight.cols); ++part) {
      const Span depth = depth_part(weight.cols, part);
      pack_pair_panels(transposed(weight), depth, cols, room, packed_panels(words, depth, cols));
    }
  });
}

// An addition's panels must line up with the result's on every instruction set.
bool can_fuse(std::span<const ThinMatmul> additions) {
  constexpr int64_t kWidestPanel = 32;
  int64_t steps = 0;
  for (const ThinMatmul& thin : additions) {
    const bool is_bf16 = thin.a.type == DType::kBF16 && thin.b.matrix.type == DType::kBF16;
    if (!is_bf16 || thin.first_column % kWidestPanel != 0) return false;
    steps += steps_for(thin.a.cols);
  }
  return steps <= kAdditionSteps;
}

// Cooper Lake has the dot instruction, but not all else that Highway's targets with it need.
bool goes_to_onednn() {
  return HWY_TARGET == HWY_AVX3_SPR ? has_amx() : HWY_TARGET == HWY_AVX3 && has_bf16_instructions();
}

}  // namespace
}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtune::ops::tuned {

HWY_EXPORT(goes_to_onednn);
HWY_EXPORT(can_fuse);
HWY_EXPORT(multiply);
HWY_EXPORT(pack_ahead);

bool bf16_goes_to_onednn() { return HWY_DYNAMIC_DISPATCH(goes_to_onednn)(); }

bool can_fuse_in_bf16(std::span<const ThinMatmul> additions) { return HWY_DYNAMIC_DISPATCH(can_fuse)(additions); }

void multiply_in_bf16_panels(std::span<const MatmulCall> calls, Scratch& per_thread) {
  HWY_DYNAMIC_DISPATCH(multiply)(calls, per_thread);
}

void pack_bf16_weight(const Matrix& weight, const Matrix& words) {
  expect(weight.type == DType::kBF16 && fills_bf16_panels(weight.rows, weight.cols) && words.contiguous() &&
             words.rows == weight.rows && 2 * words.cols == weight.cols,
         "a bf16 weight that fills its panels");
  HWY_DYNAMIC_DISPATCH(pack_ahead)(weight, words);
}

}  // namespace shardtune::ops::tuned
#endif
