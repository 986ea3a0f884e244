// fp32 matmuls for AVX2, where they outrun oneDNN's and need no compiling for each new number of tokens.
#include "ops/tuned/panel_matmul.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/tuned/fp32_matmul.cc"
#include <hwy/foreach_target.h>

#include "ops/tuned/fp32_block-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {
namespace {

#if HWY_TARGET == HWY_AVX2

bool multiply(const MatmulCall& call, Scratch& per_thread) {
  // Packing a weight costs as much as multiplying it by a few rows.
  if (call.out.rows < kStripRows) return false;
  float* const scratch = per_thread.get<float>(thread_count() * kThreadFloats);
  parallel_blocks(call.out, kStripRows, kPanelCols, most_block_cols(call.a.cols()), [&](Span rows, Span cols) {
    multiply_block(call, rows, cols, scratch + thread_index() * kThreadFloats);
  });
  return true;
}

#else

bool multiply(const MatmulCall& /*call*/, Scratch& /*per_thread*/) { return false; }

#endif

}  // namespace
}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtune::ops::tuned {

HWY_EXPORT(multiply);

bool multiply_in_fp32_panels(const MatmulCall& call, Scratch& per_thread) {
  return HWY_DYNAMIC_DISPATCH(multiply)(call, per_thread);
}

}  // namespace shardtune::ops::tuned
#endif
