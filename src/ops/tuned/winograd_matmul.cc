#include "ops/tuned/winograd_matmul.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/tuned/winograd_matmul.cc"
#include <hwy/foreach_target.h>

#include "ops/tuned/fp32_strip-inl.h"
#include "ops/tuned/winograd_tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {
namespace {

#if HWY_TARGET == HWY_AVX2

using namespace winograd;

// A tile reads its panel four times as fast as its strip, so it is a panel that stays in the first-level cache,
constexpr int64_t kMostDepth = 288;
// while a band of strips and a block of panels stay in the second,
constexpr int64_t kBandRows = 96;
constexpr int64_t kBlockCols = 128;
// and a task's strips and its part of the result in the third.
constexpr int64_t kTaskRows = 640;
constexpr int64_t kTaskCols = 2048;

constexpr int64_t kStripsFloats = kTaskRows / kTileRows * strip_floats(kMostDepth);
constexpr int64_t kPanelsFloats = kBlockCols * panel_rows(kMostDepth);
constexpr int64_t kThreadFloats = kStripsFloats + kPanelsFloats + BlockAdditions::floats_for(kBlockCols);

// Zen 3 has two adders beside its two multipliers. Where they share their ports, an addition costs as much as an FMA.
bool has_spare_adders() { return __builtin_cpu_is("amdfam19h") != 0; }

HWY_NOINLINE HWY_FLATTEN void multiply_panel(const float* strips, const float* panel, int64_t depth,
                                             TileTarget target) {
  for (; target.rows > 0; target.rows -= kTileRows, target.corner += kTileRows * target.stride) {
    multiply_tile(strips, panel, depth, target);
    strips += strip_floats(depth);
  }
}

// One part of the depth, for one task's rows.
class PackedPart {
 public:
  PackedPart(const MatmulCall& call, Span rows, Span depth, float* scratch)
      : call_(call),
        rows_(rows),
        depth_(depth),
        padded_depth_(round_up(depth.count, kGroup)),
        strips_(scratch),
        panels_(scratch + kStripsFloats) {
    const Matrix a = call.a.matrix.row_range(rows.first, rows.count).col_range(depth.first, depth.count);
    for (int64_t row = 0; row < a.rows; row += kTileRows) {
      pack_strip(a.row_range(row, std::min(kTileRows, a.rows - row)), strip_of(row));
    }
  }

  // For at most kBlockCols columns.
  void multiply(Span cols) const {
    pack_panels(call_.b, depth_, cols, panel_rows(padded_depth_), panels_);
    for (int64_t col = 0; col < cols.count; col += kPanelCols) finish_panel(panel_of(col), padded_depth_);
    const bool is_last = depth_.end() == call_.a.cols();
    const BlockAdditions additions(call_, is_last ? cols : Span{}, panels_ + kPanelsFloats);
    const Write write = depth_.first == 0 ? call_.write : Write::kAdd;
    for (int64_t row = 0; row < rows_.count; row += kBandRows) {
      const Span band{rows_.first + row, std::min(kBandRows, rows_.count - row)};
      float* const corner = call_.out.row<float>(band.first) + cols.first;
      for (int64_t col = 0; col < cols.count; col += kPanelCols) {
        multiply_panel(strip_of(row), panel_of(col), padded_depth_,
                       {corner + col, call_.out.stride, band.count, cols.count - col, write, call_.scale});
      }
      additions.add_to(band);
    }
  }

 private:
  float* strip_of(int64_t row) const { return strips_ + row / kTileRows * strip_floats(padded_depth_); }
  float* panel_of(int64_t col) const { return panels_ + col * panel_rows(padded_depth_); }

  const MatmulCall& call_;
  Span rows_;
  Span depth_;
  int64_t padded_depth_;
  float* strips_;
  float* panels_;
};

void multiply_task(const MatmulCall& call, Span rows, Span cols, float* scratch) {
  const int64_t depth_parts = ceil_div(call.a.cols(), kMostDepth);
  for (int64_t part = 0; part < depth_parts; ++part) {
    const PackedPart packed(call, rows, part_of(call.a.cols(), kUnrolled, depth_parts, part), scratch);
    for (int64_t col = cols.first; col < cols.end(); col += kBlockCols) {
      packed.multiply({col, std::min(kBlockCols, cols.end() - col)});
    }
  }
}

// The cuts of the rows and of the columns that give the threads equally many tasks, and the least to pack.
std::pair<int64_t, int64_t> cuts_of(const Matrix& out) {
  // Each cut of the rows packs the right operand again, which costs about twice as much as the left one.
  const auto packing = [&](std::pair<int64_t, int64_t> cuts) {
    return 2 * cuts.first * out.cols + cuts.second * out.rows;
  };
  const int64_t threads = thread_count();
  const auto with_row_threads = [&](int64_t count) {
    return std::pair{round_up(ceil_div(out.rows, kTaskRows), count),
                     round_up(ceil_div(out.cols, kTaskCols), threads / count)};
  };
  std::pair best = with_row_threads(1);
  for (int64_t count = 2; count <= threads; ++count) {
    if (threads % count == 0 && packing(with_row_threads(count)) < packing(best)) best = with_row_threads(count);
  }
  return best;
}

void multiply(const MatmulCall& call, Scratch& per_thread) {
  float* const scratch = per_thread.get<float>(thread_count() * kThreadFloats);
  const auto [row_parts, col_parts] = cuts_of(call.out);
  parallel_tasks(row_parts * col_parts, [&](int64_t task) {
    const Span rows = part_of(call.out.rows, kTileRows, row_parts, task % row_parts);
    const Span cols = part_of(call.out.cols, kPanelCols, col_parts, task / row_parts);
    if (rows.count > 0 && cols.count > 0) multiply_task(call, rows, cols, scratch + thread_index() * kThreadFloats);
  });
}

#else

bool has_spare_adders() { return false; }

void multiply(const MatmulCall& /*call*/, Scratch& /*per_thread*/) { expect(false, "AVX2 for Winograd's matmul"); }

#endif

}  // namespace
}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtune::ops::tuned {

HWY_EXPORT(has_spare_adders);
HWY_EXPORT(multiply);

bool gains_by_winograd(const MatmulCall& call) {
  // With less, scaling the operands takes much of what is gained.
  constexpr int64_t kFewestCols = 128;
  constexpr int64_t kLeastDepth = 128;
  return call.out.cols >= kFewestCols && call.a.cols() >= kLeastDepth && HWY_DYNAMIC_DISPATCH(has_spare_adders)();
}

void multiply_by_winograd(const MatmulCall& call, Scratch& per_thread) {
  HWY_DYNAMIC_DISPATCH(multiply)(call, per_thread);
}

}  // namespace shardtune::ops::tuned
#endif
