#include "ops/tuned/parallel.h"
#include "ops/tuned/tuned_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/tuned/gates.cc"
#include <hwy/foreach_target.h>

#include "ops/tuned/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {
namespace {

struct Opened {
  Vec value;
  Vec slope;
};

// SiLU and GELU are x s with s = sigmoid(u(x)), since (1 + tanh(y)) / 2 = sigmoid(2 y). The slope is
// s + x s (1 - s) u'.
HWY_INLINE Opened open_gate(Vec x, Gate kind) {
  constexpr float kLinear = 1.5957691216F;  // 2 sqrt(2 / pi).
  constexpr float kCubic = kLinear * 0.044715F;
  if (kind == Gate::kIdentity) return {x, splat(1)};
  if (kind == Gate::kSquaredRelu) {
    const Vec positive = hn::IfThenZeroElse(hn::Lt(x, splat(0)), x);
    return {hn::Mul(positive, positive), hn::Add(positive, positive)};
  }
  const bool is_gelu = kind == Gate::kTanhGelu;
  const Vec s = sigmoid(is_gelu ? hn::Mul(x, hn::MulAdd(hn::Mul(x, x), splat(kCubic), splat(kLinear))) : x);
  const Vec rest = hn::Sub(splat(1), s);
  if (kind == Gate::kSigmoid) return {hn::IfThenElse(hn::IsNaN(x), x, s), hn::Mul(s, rest)};
  const Vec opened = hn::Mul(x, s);
  const Vec steep = is_gelu ? hn::Mul(opened, hn::MulAdd(hn::Mul(x, x), splat(3 * kCubic), splat(kLinear))) : opened;
  return {opened, hn::MulAdd(steep, rest, s)};
}

void gate_rows(const Gating& in, const Matrix& out, Gate kind) {
  with_activation_type(out.type, [&]<typename T>(T) HWY_ATTR {
    for (int64_t row = 0; row < out.rows; ++row) {
      const T* gates = in.gate.row<T>(row);
      const T* values = in.value ? in.value.row<T>(row) : nullptr;
      T* outs = out.row<T>(row);
      each_vector(out.cols, [&](auto at) HWY_ATTR {
        const Vec opened = open_gate(at.load(gates), kind).value;
        at.store(values != nullptr ? hn::Mul(opened, at.load(values)) : opened, outs);
      });
    }
  });
}

void gate_backward_rows(const Gating& in, const Matrix& grad_out, const Gating& grads, Gate kind) {
  with_activation_type(grad_out.type, [&]<typename T>(T) HWY_ATTR {
    for (int64_t row = 0; row < grad_out.rows; ++row) {
      const T* gates = in.gate.row<T>(row);
      const T* values = in.value ? in.value.row<T>(row) : nullptr;
      const T* given = grad_out.row<T>(row);
      T* grad_gates = grads.gate.row<T>(row);
      T* grad_values = in.value ? grads.value.row<T>(row) : nullptr;
      each_vector(grad_out.cols, [&](auto at) HWY_ATTR {
        const Opened opened = open_gate(at.load(gates), kind);
        const Vec grad = at.load(given);
        at.store(hn::Mul(values != nullptr ? hn::Mul(grad, at.load(values)) : grad, opened.slope), grad_gates);
        if (values != nullptr) at.store(hn::Mul(grad, opened.value), grad_values);
      });
    }
  });
}

}  // namespace
}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtune::ops::tuned {

HWY_EXPORT(gate_rows);
HWY_EXPORT(gate_backward_rows);

void TunedKernels::gate(const Gating& in, Matrix out, Gate kind) {
  parallel_rows(out.rows, out.cols, [&](int64_t begin, int64_t end) {
    const auto part = [&](const Matrix& all) { return all.row_range(begin, end - begin); };
    HWY_DYNAMIC_DISPATCH(gate_rows)({part(in.gate), part(in.value)}, part(out), kind);
  });
}

void TunedKernels::gate_backward(const Gating& in, Matrix grad_out, const Gating& grads, Gate kind) {
  parallel_rows(grad_out.rows, grad_out.cols, [&](int64_t begin, int64_t end) {
    const auto part = [&](const Matrix& all) { return all.row_range(begin, end - begin); };
    HWY_DYNAMIC_DISPATCH(gate_backward_rows)({part(in.gate), part(in.value)}, part(grad_out),
                                             {part(grads.gate), part(grads.value)}, kind);
  });
}

}  // namespace shardtune::ops::tuned
#endif
