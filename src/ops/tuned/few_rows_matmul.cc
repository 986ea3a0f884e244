// The matmuls of decoding: few rows, times a weight that is read once, where it lies and in the type that it has.
//
// Each element is summed in the order of the panel matmuls, so a row has the same bits here as there. That rules out
// the usual dot products, with the inputs across a vector's lanes. The lanes hold either outputs or rows.
#include "ops/tuned/panel_matmul.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/tuned/few_rows_matmul.cc"
#include <hwy/foreach_target.h>

#include "ops/tuned/outputs_in_lanes-inl.h"
#include "ops/tuned/rows_in_lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {
namespace {

// With more, a vector that is partly empty is faster than transposing the weight.
constexpr int kMostRowsTransposing = 4;

// Starting the other threads costs about as much as reading this many weights.
constexpr int64_t kWeightsPerTask = 16 << 10;

// Calls body(columns) for nearly equal parts of `cols`, of at most `most` each.
template <typename Body>
HWY_INLINE void each_block(Span cols, int64_t most, const Body& body) {
  const int64_t blocks = ceil_div(ceil_div(cols.count, kPanelCols), most / kPanelCols);
  for (int64_t block = 0; block < blocks; ++block) {
    const Span own = part_of(cols.count, kPanelCols, blocks, block);
    body(Span{cols.first + own.first, own.count});
  }
}

// Panels take what the others cannot, and what is narrower than it is tall, as an adapter's first factor may be.
bool suits_panels(const MatmulCall& call, Span cols) {
  return call.b.transposed && (call.a.cols() % kUnrolled != 0 || cols.count < std::max(kLanes, call.out.rows));
}

void multiply_columns(const MatmulCall& call, Span cols, float* scratch) {
  const Span rows{0, call.out.rows};
  if (suits_panels(call, cols)) {
    return each_block(cols, most_block_cols(call.a.cols()),
                      [&](Span block) HWY_ATTR { multiply_block(call, rows, block, scratch); });
  }
  with_weight_type(call.b.matrix.type, [&]<typename T>(T) HWY_ATTR {
    if (!call.b.transposed) {
      each_block(cols, kBlockFloats / rows.count,
                 [&](Span block) HWY_ATTR { multiply_by_rows<T>(call, block, scratch); });
    } else if (rows.count <= kMostRowsTransposing) {
      multiply_transposing<T, kMostRowsTransposing>(call, cols);
    } else {
      multiply_widening<T>(call, cols, scratch);
    }
  });
  if (call.additions.empty()) return;
  each_block(cols, kMostCols, [&](Span block) HWY_ATTR { BlockAdditions(call, block, scratch).add_to(rows); });
}

void multiply_on_all_threads(const MatmulCall& call, Scratch& per_thread) {
  float* const scratch = per_thread.get<float>(thread_count() * kFewRowsFloats);
  const int64_t work = call.b.matrix.size() * ceil_div(call.out.rows, kLanes);
  const int64_t tasks = std::min<int64_t>(thread_count(), ceil_div(work, kWeightsPerTask));
  const bool cuts_rows = call.out.rows > call.out.cols && call.additions.empty();
  const auto multiply_share = [&](int64_t task) HWY_ATTR {
    const Span rows = cuts_rows ? part_of(call.out.rows, kStripRows, tasks, task) : Span{0, call.out.rows};
    const Span cols = cuts_rows ? Span{0, call.out.cols} : part_of(call.out.cols, kPanelCols, tasks, task);
    if (rows.count == 0 || cols.count == 0) return;
    MatmulCall share = call;
    share.a.matrix = call.a.matrix.row_range(rows.first, rows.count);
    share.out = call.out.row_range(rows.first, rows.count);
    multiply_columns(share, cols, scratch + thread_index() * kFewRowsFloats);
  };
  parallel_tasks(tasks, multiply_share, /*uneven=*/false);
}

}  // namespace
}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtune::ops::tuned {

HWY_EXPORT(multiply_columns);
HWY_EXPORT(multiply_on_all_threads);

void multiply_few_rows(const MatmulCall& call, Scratch& per_thread) {
  HWY_DYNAMIC_DISPATCH(multiply_on_all_threads)(call, per_thread);
}

void multiply_few_rows(const MatmulCall& call, Span cols, float* scratch) {
  HWY_DYNAMIC_DISPATCH(multiply_columns)(call, cols, scratch);
}

}  // namespace shardtune::ops::tuned
#endif
