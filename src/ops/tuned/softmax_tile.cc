#include <cmath>

#include "ops/tuned/parallel.h"
#include "ops/tuned/tuned_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/tuned/softmax_tile.cc"
#include <hwy/foreach_target.h>

#include "ops/tuned/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {
namespace {

// Returns the sum of exp(logit - max), which it also writes to `out` unless that is null.
template <typename T>
HWY_INLINE float exponentiate(const float* logits, int64_t count, float max, T* out) {
  Vec sum = splat(0);
  each_vector(count, [&](auto at) HWY_ATTR {
    const Vec exps = at.pad_with(exp(hn::Sub(at.load(logits), splat(max))), splat(0));
    sum = hn::Add(sum, exps);
    if (out != nullptr) at.store(exps, out);
  });
  return hn::ReduceSum(kFloats, sum);
}

template <typename T>
HWY_INLINE void softmax_row(const float* logits, int64_t count, int64_t target, float* state, T* others,
                            std::span<float> running) {
  Vec maxima = splat(state[kMaxLogit]);
  each_vector(count, [&](auto at) HWY_ATTR { maxima = hn::Max(maxima, at.pad_with(at.load(logits), maxima)); });
  const float max = hn::ReduceMax(kFloats, maxima);

  const bool has_target = target >= 0 && target < count;
  float sum = exponentiate(logits, has_target ? target : count, max, others);
  if (has_target) {
    state[kTargetLogit] = logits[target];
    if (others != nullptr) others[target] = hwy::ConvertScalarTo<T>(0);
    sum += exponentiate(logits + target + 1, count - target - 1, max, others ? others + target + 1 : nullptr);
  }

  const float shrink = std::exp(state[kMaxLogit] - max);
  state[kMaxLogit] = max;
  state[kOthersSum] = state[kOthersSum] * shrink + sum;
  if (shrink == 1) return;
  each_vector(std::ssize(running),
              [&](auto at) HWY_ATTR { at.store(hn::Mul(at.load(running.data()), splat(shrink)), running.data()); });
}

void softmax_rows(const Matrix& logits, int64_t first_id, const Matrix& targets, const Matrix& state,
                  const Matrix& others, const Matrix& running) {
  with_activation_type(others.type, [&]<typename T>(T) HWY_ATTR {
    for (int64_t row = 0; row < logits.rows; ++row) {
      // A matrix that is not wanted has null, empty rows.
      softmax_row(logits.row<float>(row), logits.cols, *targets.row<int32_t>(row) - first_id, state.row<float>(row),
                  others.row<T>(row), std::span(running.row<float>(row), running.cols));
    }
  });
}

void cap_rows(const Matrix& values, float cap) {
  for (int64_t row = 0; row < values.rows; ++row) {
    float* x = values.row<float>(row);
    each_vector(values.cols,
                [&](auto at) HWY_ATTR { at.store(hn::Mul(tanh(hn::Mul(at.load(x), splat(1 / cap))), splat(cap)), x); });
  }
}

void cap_backward_rows(const Matrix& capped, float cap, const Matrix& grad) {
  with_activation_type(grad.type, [&]<typename T>(T) HWY_ATTR {
    for (int64_t row = 0; row < grad.rows; ++row) {
      each_vector(grad.cols, [&](auto at) HWY_ATTR {
        const Vec squashed = hn::Mul(at.load(capped.row<float>(row)), splat(1 / cap));
        at.store(hn::Mul(at.load(grad.row<T>(row)), hn::NegMulAdd(squashed, squashed, splat(1))), grad.row<T>(row));
      });
    }
  });
}

}  // namespace
}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtune::ops::tuned {

HWY_EXPORT(softmax_rows);
HWY_EXPORT(cap_rows);
HWY_EXPORT(cap_backward_rows);

namespace {

// Both are relative to the max.
double target_logit(const float* state) { return double{state[kTargetLogit]} - state[kMaxLogit]; }
double whole_sum(const float* state) { return state[kOthersSum] + std::exp(target_logit(state)); }

}  // namespace

void TunedKernels::soft_cap(Matrix values, float cap) {
  parallel_rows(values.rows, values.cols, [&](int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(cap_rows)(values.row_range(begin, end - begin), cap);
  });
}

void TunedKernels::soft_cap_backward(Matrix capped, float cap, Matrix grad) {
  parallel_rows(grad.rows, grad.cols, [&](int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(cap_backward_rows)(capped.row_range(begin, end - begin), cap,
                                            grad.row_range(begin, end - begin));
  });
}

void TunedKernels::softmax_log_probs(Matrix state, Matrix out) {
  for (int64_t row = 0; row < out.rows; ++row) {
    const float* own = state.row<float>(row);
    *out.row<float>(row) = static_cast<float>(target_logit(own) - std::log(whole_sum(own)));
  }
}

void TunedKernels::softmax_scales(const SoftmaxScales& call) {
  for (int64_t row = 0; row < call.state.rows; ++row) {
    const float* state = call.state.row<float>(row);
    const float scale = static_cast<float>(1 / whole_sum(state)) * *call.weights.row<float>(row);
    *call.of_others.row<float>(row) =
        call.max_then ? scale * std::exp(*call.max_then.row<float>(row) - state[kMaxLogit]) : scale;
    if (!call.of_target) continue;
    const float squashed = call.cap == 0 ? 0 : state[kTargetLogit] / call.cap;
    *call.of_target.row<float>(row) = -scale * state[kOthersSum] * (1 - squashed * squashed);
  }
}

void TunedKernels::softmax_tile(Matrix logits, int64_t first_id, Matrix targets, Matrix state, Matrix others,
                                Matrix running) {
  parallel_rows(logits.rows, logits.cols, [&](int64_t begin, int64_t end) {
    const auto part = [&](const Matrix& matrix) { return matrix.row_range(begin, end - begin); };
    HWY_DYNAMIC_DISPATCH(softmax_rows)(part(logits), first_id, part(targets), part(state), part(others), part(running));
  });
}

}  // namespace shardtune::ops::tuned
#endif
