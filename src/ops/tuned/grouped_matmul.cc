// The matmuls of many experts as one parallel loop over blocks. Each expert has another number of rows in every call,
// for which oneDNN would compile anew, so these are panel matmuls on every instruction set.
#include <vector>

#include "ops/tuned/bf16_matmul.h"
#include "ops/tuned/panel_matmul.h"
#include "ops/tuned/tuned_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/tuned/grouped_matmul.cc"
#include <hwy/foreach_target.h>

#include "ops/tuned/fp32_block-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {
namespace {

void multiply_all(std::span<const MatmulCall> calls, Scratch& per_thread) {
  struct Block {
    const MatmulCall* call;
    Span rows;
    Span cols;
  };
  std::vector<Block> blocks;
  for (const MatmulCall& call : calls) {
    if (has_few_rows(call.a, call.b)) {
      const int64_t parts = ceil_div(int64_t{2} * thread_count(), std::ssize(calls));
      for (int64_t part = 0; part < parts; ++part) {
        const Span cols = part_of(call.out.cols, kPanelCols, parts, part);
        if (cols.count > 0) blocks.push_back({&call, {0, call.out.rows}, cols});
      }
      continue;
    }
    const int64_t most_cols = most_block_cols(call.a.cols());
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
    if (has_few_rows(call->a, call->b)) return multiply_few_rows(*call, cols, own);
    multiply_block(*call, rows, cols, own);
  });
}

}  // namespace
}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtune::ops::tuned {

HWY_EXPORT(multiply_all);

namespace {

bool are_bf16(const Matrix& a, const Matrix& b) { return a.type == DType::kBF16 && b.type == DType::kBF16; }

// Few rows do not repay the packing.
bool suits_bf16_panels(const GroupedMatmul& call) {
  return call.in.rows > kFewRows && !call.int8 && are_bf16(call.in, call.weights.matrix) &&
         (!call.thin || are_bf16(call.thin, call.thin_weights.matrix));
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
  const bool in_bf16 = suits_bf16_panels(call);
  const Matrix in = in_bf16 ? call.in : converted(call.in, DType::kF32, 0);
  const Matrix thin = in_bf16 || !call.thin ? call.thin : converted(call.thin, DType::kF32, 1);
  const bool is_narrow = !in_bf16 && call.out.type != DType::kF32;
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
  } else if (in_bf16) {
    multiply_in_bf16_panels(calls, per_thread_);
  } else {
    HWY_DYNAMIC_DISPATCH(multiply_all)(calls, per_thread_);
  }
  if (is_narrow) copy(out, call.out, call.write);
}

void TunedKernels::grouped_outer_product(RowGroups groups, Matrix a, Matrix b, Matrix out, Write write, float scale) {
  // On Intel's CPUs, the vectors' dot instruction is not known to outrun fp32's.
  const bool in_bf16 = are_bf16(a, b) && !bf16_goes_to_onednn();
  if (!in_bf16) a = converted(a, DType::kF32, 0);
  std::vector<MatmulCall> calls;
  for (int64_t group = 0; group < groups.count(); ++group) {
    const Matrix left = groups.rows_of(a, group);
    const Matrix result = groups.matrix_of(out, group);
    if (left.rows > 0) calls.push_back({transposed(left), groups.rows_of(b, group), result, write, scale});
    if (left.rows == 0 && write == Write::kOverwrite) zero(result);
  }
  if (in_bf16) return multiply_in_bf16_panels(calls, per_thread_);
  HWY_DYNAMIC_DISPATCH(multiply_all)(calls, per_thread_);
}

}  // namespace shardtune::ops::tuned
#endif
