// The matmuls of so few rows that memory bounds them: a vector holds the sums of several outputs for one row. Highway
// compiles this once per instruction set, so the guard toggles.
#if defined(SHARDTUNE_OUTPUTS_IN_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDTUNE_OUTPUTS_IN_LANES_INL_H
#undef SHARDTUNE_OUTPUTS_IN_LANES_INL_H
#else
#define SHARDTUNE_OUTPUTS_IN_LANES_INL_H
#endif

#include "ops/tuned/fp32_block-inl.h"
#include "ops/tuned/transpose-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {

// The sums of kRows rows, for outputs that are `pitch` apart.
template <int kRows>
class SpreadOutputs {
 public:
  // The outputs before `first_owned` are another vector's to write.
  HWY_INLINE SpreadOutputs(const MatmulCall& call, int64_t first, int64_t pitch, int64_t first_owned)
      : call_(call), first_(first), pitch_(pitch), first_owned_(first_owned) {
    if (call.write == Write::kAdd) for_each_owned([](float& total, const float& out) { total = out; });
  }

  HWY_INLINE void end_part(const Vec (&sums)[kRows]) {
    HWY_UNROLL(4) for (int row = 0; row < kRows; ++row) {
      hn::Store(hn::MulAdd(sums[row], splat(call_.scale), hn::Load(kFloats, totals_[row])), kFloats, totals_[row]);
    }
  }

  HWY_INLINE void write() {
    for_each_owned([](const float& total, float& out) { out = total; });
  }

 private:
  template <typename Body>
  HWY_INLINE void for_each_owned(const Body& body) {
    for (int row = 0; row < kRows; ++row) {
      for (int64_t lane = 0, col = first_; lane < kLanes; ++lane, col += pitch_) {
        if (col >= first_owned_) body(totals_[row][lane], call_.out.row<float>(row)[col]);
      }
    }
  }

  HWY_ALIGN float totals_[kRows][kLanes] = {};
  const MatmulCall& call_;
  int64_t first_;
  int64_t pitch_;
  int64_t first_owned_;
};

constexpr int64_t kLinesAhead = 4;

// For a weight [outputs, inputs], of which `cols` has at least kLanes outputs. Each lane takes a run of adjacent
// outputs, and so reads one long stream. A core draws about half as much again from many streams as from one.
template <typename T, int kRows>
HWY_NOINLINE HWY_FLATTEN void multiply_transposing(const MatmulCall& call, Span cols) {
  if constexpr (kRows > 1) {
    if (call.out.rows < kRows) return multiply_transposing<T, kRows - 1>(call, cols);
  }
  const Matrix in = call.a.matrix;
  const Matrix weight = call.b.matrix;
  // Two vectors hide the latency of the additions. Lanes that are a multiple of 4 KiB apart share a set of the
  // first-level cache, which has room for one vector's. An odd pitch spreads them, and where the length of the weight's
  // rows defeats that, the second vector stays a cache line behind.
  const int64_t pitch = std::min(ceil_div(cols.count, 2 * kLanes) | 1, cols.count / kLanes);
  const int64_t lag = weight.stride * sizeof(T) % 2048 == 0 ? kLineBytes / sizeof(T) : 0;
  const int64_t depth_parts = ceil_div(in.cols, kMostDepth);
  const auto add_step = [&](int64_t first_output, int64_t first_input, Vec(&sums)[kRows]) HWY_ATTR {
    const T* const corner = weight.row<T>(first_output) + first_input;
    // A step reads up to a quarter of each lane's cache line, so every fourth lane in turn asks for a later one.
    const uint64_t turn = static_cast<uint64_t>(first_input) / kColumnsPerStep<T> % 4;
    constexpr int64_t kAhead = kLinesAhead * kLineBytes / sizeof(T);
    HWY_UNROLL(4) for (int64_t lane = 0; lane < kLanes; lane += 4) {
      hwy::Prefetch(corner + (lane + turn) * pitch * weight.stride + kAhead);
    }
    each_column(corner, pitch * weight.stride, [&](int k, Vec weights) HWY_ATTR {
      HWY_UNROLL(4) for (int row = 0; row < kRows; ++row) {
        sums[row] = hn::MulAdd(splat(in.row<float>(row)[first_input + k]), weights, sums[row]);
      }
    });
  };
  for (int64_t first = cols.first; first < cols.first + pitch; ++first) {
    const int64_t second = first + cols.count - kLanes * pitch;
    SpreadOutputs<kRows> ahead(call, first, pitch, cols.first);
    SpreadOutputs<kRows> behind(call, second, pitch, cols.first + kLanes * pitch);
    for (int64_t part = 0; part < depth_parts; ++part) {
      const Span depth = part_of(in.cols, kUnrolled, depth_parts, part);
      const int64_t lead = std::min(lag, depth.count);
      Vec sums[2][kRows];
      HWY_UNROLL(4) for (int row = 0; row < kRows; ++row) sums[0][row] = sums[1][row] = splat(0);
      int64_t k = depth.first;
      for (; k < depth.first + lead; k += kColumnsPerStep<T>) add_step(first, k, sums[0]);
      for (; k < depth.end(); k += kColumnsPerStep<T>) {
        add_step(first, k, sums[0]);
        add_step(second, k - lead, sums[1]);
      }
      for (k -= lead; k < depth.end(); k += kColumnsPerStep<T>) add_step(second, k, sums[1]);
      ahead.end_part(sums[0]);
      behind.end_part(sums[1]);
    }
    ahead.write();
    behind.write();
  }
}

// Adds kInputs rows of a weight [inputs, outputs], from `first_input` on, to `sums` [rows, outputs].
template <typename T, int kInputs>
HWY_INLINE void add_inputs(const Matrix& in, const Matrix& weight, int64_t first_input, float* sums) {
  each_vector(weight.cols, [&](auto at) HWY_ATTR {
    Vec weights[kInputs];
    HWY_UNROLL(8) for (int k = 0; k < kInputs; ++k) weights[k] = at.load(weight.row<T>(first_input + k));
    for (int64_t row = 0; row < in.rows; ++row) {
      Vec sum = at.load(sums + row * weight.cols);
      HWY_UNROLL(8) for (int k = 0; k < kInputs; ++k) {
        sum = hn::MulAdd(splat(in.row<float>(row)[first_input + k]), weights[k], sum);
      }
      at.store(sum, sums + row * weight.cols);
    }
  });
}

// For a weight [inputs, outputs]. `sums` has room for the result's `cols`.
template <typename T>
HWY_NOINLINE HWY_FLATTEN void multiply_by_rows(const MatmulCall& call, Span cols, float* sums) {
  constexpr int kInputs = 8;
  const Matrix in = call.a.matrix;
  const Matrix weight = call.b.matrix.col_range(cols.first, cols.count);
  const int64_t depth_parts = ceil_div(in.cols, kMostDepth);
  for (int64_t part = 0; part < depth_parts; ++part) {
    const Span depth = part_of(in.cols, kUnrolled, depth_parts, part);
    std::fill_n(sums, in.rows * cols.count, 0.0F);
    int64_t k = depth.first;
    for (; k + kInputs <= depth.end(); k += kInputs) add_inputs<T, kInputs>(in, weight, k, sums);
    for (; k < depth.end(); ++k) add_inputs<T, 1>(in, weight, k, sums);
    const bool adds = part > 0 || call.write == Write::kAdd;
    for (int64_t row = 0; row < in.rows; ++row) {
      float* const out = call.out.row<float>(row) + cols.first;
      each_vector(cols.count, [&](auto at) HWY_ATTR {
        at.store(hn::MulAdd(at.load(sums + row * cols.count), splat(call.scale), adds ? at.load(out) : splat(0)), out);
      });
    }
  }
}

}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
