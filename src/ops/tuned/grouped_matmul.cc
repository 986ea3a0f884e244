// The matmuls of many experts as one parallel loop over blocks. Each expert has another number of rows in every call,
// for which oneDNN would compile anew, so these are panel matmuls on every instruction set.
#include <vector>

#include "ops/tuned/panel_matmul.h"
#include "ops/tuned/tuned_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/tuned/grouped_matmul.cc"
#include <hwy/foreach_target.h>

#include "ops/tuned/fp32_block-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {
namespace {

// Rows of bf16 as words, each of which is two neighbours along the depth.
struct PairsInPlace : RowsInPlace {
  using Value = hwy::bfloat16_t;
};

Matrix as_words(const Matrix& pairs) {
  return {pairs.data, DType::kF32, pairs.place, pairs.rows, pairs.cols / 2, pairs.stride / 2};
}

// As pack_panels, for a bf16 operand and a depth that counts words.
void pack_pair_panels(const Operand& b, Span depth, Span cols, float* panels) {
  if (b.transposed) return pack_panels(transposed(as_words(b.matrix)), depth, cols, depth.count, panels);
  const hn::RebindToUnsigned<Floats> words;
  const int64_t padded_cols = round_up(cols.count, kPanelCols);
  for (int64_t k = 0; k < depth.count; ++k) {
    const auto* even = b.matrix.row<hwy::bfloat16_t>(2 * (depth.first + k)) + cols.first;
    const auto* odd = even + b.matrix.stride;
    const auto place = [&](int64_t col) {
      return panels + (col / kPanelCols * depth.count + k) * kPanelCols + col % kPanelCols;
    };
    for (int64_t col = cols.count / kLanes * kLanes; col < padded_cols; col += kLanes)
      hn::Store(splat(0), kFloats, place(col));
    each_vector(cols.count, [&](auto at) HWY_ATTR {
      const auto pair = hn::Or(hn::ShiftRight<16>(hn::BitCast(words, at.load(even))), hn::BitCast(words, at.load(odd)));
      hn::Store(hn::BitCast(kFloats, pair), kFloats, place(at.offset));
    });
  }
}

void multiply_pair_block(const MatmulCall& call, Span rows, Span cols, float* scratch) {
  const Matrix a = as_words(call.a.matrix);
  const int64_t depth_parts = ceil_div(a.cols, kMostDepth);
  const BlockAdditions additions(call, cols, scratch + kBlockFloats + kPackedFloats);
  for (int64_t part = 0; part < depth_parts; ++part) {
    const Span depth = part_of(a.cols, kUnrolled, depth_parts, part);
    pack_pair_panels(call.b, depth, cols, scratch);
    for (int64_t row = rows.first; row < rows.end(); row += kStripRows) {
      const TileTarget target{call.out.row<float>(row) + cols.first, call.out.stride, rows.end() - row, cols.count,
                              part == 0 ? call.write : Write::kAdd,  call.scale};
      multiply_strip(PairsInPlace{{a.row<float>(row) + depth.first, a.stride}}, scratch, depth.count, target);
      if (part + 1 == depth_parts) additions.add_to({row, std::min(kStripRows, target.rows)});
    }
  }
}

void multiply_all(std::span<const MatmulCall> calls, Scratch& per_thread) {
  struct Block {
    const MatmulCall* call;
    Span rows;
    Span cols;
  };
  const auto has_pairs = [](const MatmulCall& call) { return call.a.matrix.type == DType::kBF16; };
  const auto is_in_place = [&](const MatmulCall& call) { return !has_pairs(call) && has_few_rows(call.a, call.b); };
  std::vector<Block> blocks;
  for (const MatmulCall& call : calls) {
    if (is_in_place(call)) {
      const int64_t parts = ceil_div(int64_t{2} * thread_count(), std::ssize(calls));
      for (int64_t part = 0; part < parts; ++part) {
        const Span cols = part_of(call.out.cols, kPanelCols, parts, part);
        if (cols.count > 0) blocks.push_back({&call, {0, call.out.rows}, cols});
      }
      continue;
    }
    const int64_t most_cols = most_block_cols(call.a.cols() / (has_pairs(call) ? 2 : 1));
    const int64_t col_parts = ceil_div(ceil_div(call.out.cols, kPanelCols), most_cols / kPanelCols);
    // Each cut of the rows packs the right operand again, and so is made only to give every thread a few blocks.
    const int64_t row_parts = std::min(ceil_div(int64_t{2} * thread_count(), col_parts * std::ssize(calls)),
                                       ceil_div(call.out.rows, kPackedRows));
    for (int64_t i = 0; i < row_parts * col_parts; ++i) {
      blocks.push_back({&call, part_of(call.out.rows, kStripRows, row_parts, i % row_parts),
                        part_of(call.out.cols, kPanelCols, col_parts, i / row_parts)});
    }
  }
  // With the largest first, the threads end together.
  std::ranges::stable_sort(blocks, std::greater(),
                           [](const Block& block) { return block.rows.count * block.call->a.cols(); });
  float* const scratch = per_thread.get<float>(thread_count() * kFewRowsFloats);
  parallel_tasks(std::ssize(blocks), [&](int64_t task) {
    const auto& [call, rows, cols] = blocks[task];
    float* const own = scratch + thread_index() * kFewRowsFloats;
    if (is_in_place(*call)) return multiply_few_rows(*call, cols, own);
    (has_pairs(*call) ? multiply_pair_block : multiply_block)(*call, rows, cols, own);
  });
}

}  // namespace
}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtune::ops::tuned {

HWY_EXPORT(multiply_all);

namespace {

// Pairs need panels, which few rows do not repay.
bool can_multiply_pairs(const Matrix& in, const Matrix& weights) {
  return in.rows > kFewRows && in.type == DType::kBF16 && weights.type == DType::kBF16 && in.cols % 2 == 0 &&
         in.stride % 2 == 0 && weights.stride % 2 == 0;
}

}  // namespace

void TunedKernels::grouped_matmul(const GroupedMatmul& call) {
  if (call.out.size() == 0) return;
  const RowGroups& groups = call.groups;
  if (call.thin && call.thin.cols > kDeepestAddition) {
    grouped_matmul({groups, call.in, call.weights, call.out, call.write, call.scale, call.int8});
    return grouped_matmul({groups, call.thin, call.thin_weights, call.out, Write::kAdd, call.thin_scale});
  }
  // Widening is exact, and the sums are fp32 in any case.
  const Matrix in = can_multiply_pairs(call.in, call.weights.matrix) ? call.in : converted(call.in, DType::kF32, 0);
  const Matrix thin = call.thin ? converted(call.thin, DType::kF32, 1) : Matrix();
  const bool is_narrow = call.out.type != DType::kF32;
  const Matrix out =
      is_narrow ? host_matrix(std::span(partial_sums_.get<float>(call.out.size()), call.out.size()), call.out.rows)
                : call.out;

  std::vector<ThinMatmul> additions(groups.count());
  std::vector<MatmulCall> calls;
  for (int64_t group = 0; group < groups.count(); ++group) {
    if (groups.rows_of(out, group).rows == 0) continue;
    if (thin)
      additions[group] = {groups.rows_of(thin, group), groups.factor_of(call.thin_weights, group), 0, call.thin_scale};
    calls.push_back({groups.rows_of(in, group), groups.factor_of(call.weights, group), groups.rows_of(out, group),
                     is_narrow ? Write::kOverwrite : call.write, call.scale,
                     std::span(&additions[group], thin ? 1 : 0)});
  }
  if (call.int8) {
    for (const MatmulCall& own : calls) multiply_in_int8_panels(own, partial_sums_, per_thread_);
  } else {
    HWY_DYNAMIC_DISPATCH(multiply_all)(calls, per_thread_);
  }
  if (is_narrow) copy(out, call.out, call.write);
}

void TunedKernels::grouped_outer_product(RowGroups groups, Matrix a, Matrix b, Matrix out, Write write, float scale) {
  const Matrix wide = converted(a, DType::kF32, 0);
  std::vector<MatmulCall> calls;
  for (int64_t group = 0; group < groups.count(); ++group) {
    const Matrix left = groups.rows_of(wide, group);
    const Matrix result = groups.matrix_of(out, group);
    if (left.rows > 0) calls.push_back({transposed(left), groups.rows_of(b, group), result, write, scale});
    if (left.rows == 0 && write == Write::kOverwrite) zero(result);
  }
  HWY_DYNAMIC_DISPATCH(multiply_all)(calls, per_thread_);
}

}  // namespace shardtune::ops::tuned
#endif
