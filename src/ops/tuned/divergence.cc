#include "ops/divergence.h"

#include <array>
#include <cmath>

#include "ops/tuned/parallel.h"
#include "ops/tuned/tuned_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/tuned/divergence.cc"
#include <hwy/foreach_target.h>
// These must follow it.
#include <hwy/contrib/math/math-inl.h>

#include "ops/tuned/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {
namespace {

using TermFactors = std::array<float, 3>;

// One token of a tile. Exponentials are taken again where they are needed, which costs little beside the matmuls.
class TokenPair {
 public:
  TokenPair(const DivergenceTile& tile, int64_t row)
      : loss_(tile.loss),
        cap_(tile.cap),
        cooling_(1 / tile.loss.temperature),
        ids_(tile.student.cols),
        label_(*tile.labels.row<int32_t>(row) - tile.first_id),
        student_(tile.student.row<float>(row)),
        teacher_(tile.teacher.row<float>(row)),
        state_(tile.state.row<float>(row)),
        log_sum_ratio_(loss_.has_mixture() ? std::log(state_[kStudentSum] / state_[kTeacherSum]) : 0) {}

  // Takes the tile into the maxima and sums. Returns what that multiplies the earlier tiles' terms by.
  HWY_INLINE TermFactors normalise() const {
    const float student_drop = raise(kStudentMax, student_);
    const float student_shrink = std::exp(student_drop * cooling_);
    const float teacher_shrink = std::exp(raise(kTeacherMax, teacher_) * cooling_);
    const float plain_shrink = std::exp(student_drop);
    state_[kStudentSum] = state_[kStudentSum] * student_shrink + sum([&](auto at) HWY_ATTR { return student_exp(at); });
    state_[kTeacherSum] = state_[kTeacherSum] * teacher_shrink + sum([&](auto at) HWY_ATTR { return teacher_exp(at); });
    if (loss_.has_plain_softmax())
      state_[kPlainSum] = state_[kPlainSum] * plain_shrink + sum([&](auto at) HWY_ATTR { return plain_exp(at); });
    if (has_label()) state_[kLabelLogit] = student_[label_];
    return {student_shrink, loss_.is_forward_kl() ? teacher_shrink : student_shrink, plain_shrink};
  }

  // Takes the tile into the mean gap, and returns how far that moves it.
  HWY_INLINE float measure(float shrink) const {
    Vec weights = splat(0);
    Vec pull = splat(0);
    Vec teacher_kl = splat(0);
    each_vector(ids_, [&](auto at) HWY_ATTR {
      const Vec own_gap = gap(at);
      const Vec weight = at.pad_with(loss_.is_forward_kl() ? teacher_exp(at) : student_exp(at), splat(0));
      weights = hn::Add(weights, weight);
      pull = hn::MulAdd(weight, hn::Sub(own_gap, splat(state_[kMeanGap])), pull);
      if (loss_.has_mixture())
        teacher_kl = hn::MulAdd(at.pad_with(teacher_exp(at), splat(0)), hn::Add(log_ratio(at), own_gap), teacher_kl);
    });
    state_[kTeacherKl] += hn::ReduceSum(kFloats, teacher_kl) / state_[kTeacherSum];
    state_[kGapWeight] = state_[kGapWeight] * shrink + hn::ReduceSum(kFloats, weights);
    const float shift = state_[kGapWeight] == 0 ? 0 : hn::ReduceSum(kFloats, pull) / state_[kGapWeight];
    state_[kMeanGap] += shift;
    return shift;
  }

  template <typename T>
  HWY_INLINE void write_terms(T* terms) const {
    each_vector(ids_, [&](auto at) HWY_ATTR {
      const Vec exps = student_exp(at);
      at.store(through_cap(at, exps), terms + kStudentTerm * ids_);
      at.store(through_cap(at, gap_term(at, exps)), terms + kGapTerm * ids_);
      if (loss_.has_plain_softmax()) at.store(through_cap(at, plain_exp(at)), terms + kPlainTerm * ids_);
    });
  }

  template <typename T>
  HWY_INLINE void write_gradient(const float* scales, T* out) const {
    const Vec label = splat(has_label() ? static_cast<float>(label_) : -1);
    const Vec of_label = splat(scales[loss_.terms()]);
    each_vector(ids_, [&](auto at) HWY_ATTR {
      const Vec exps = student_exp(at);
      Vec grad = hn::MulAdd(gap_term(at, exps), splat(scales[kGapTerm]), hn::Mul(exps, splat(scales[kStudentTerm])));
      if (loss_.has_plain_softmax()) grad = hn::MulAdd(plain_exp(at), splat(scales[kPlainTerm]), grad);
      const auto is_label = hn::Eq(hn::Iota(kFloats, static_cast<float>(at.offset)), label);
      at.store(hn::Add(through_cap(at, grad), hn::IfThenElseZero(is_label, of_label)), out);
    });
  }

 private:
  bool has_label() const { return label_ >= 0 && label_ < ids_; }

  // Returns the old max less the new.
  HWY_INLINE float raise(DivergenceState max, const float* logits) const {
    const float before = state_[max];
    Vec maxima = splat(before);
    each_vector(ids_, [&](auto at) HWY_ATTR { maxima = hn::Max(maxima, at.pad_with(at.load(logits), maxima)); });
    state_[max] = hn::ReduceMax(kFloats, maxima);
    return before - state_[max];
  }

  template <typename Values>
  HWY_INLINE float sum(const Values& values) const {
    Vec total = splat(0);
    each_vector(ids_, [&](auto at) HWY_ATTR { total = hn::Add(total, at.pad_with(values(at), splat(0))); });
    return hn::ReduceSum(kFloats, total);
  }

  template <typename At>
  HWY_INLINE Vec cooled(const At& at, const float* logits, DivergenceState max) const {
    return hn::Mul(hn::Sub(at.load(logits), splat(state_[max])), splat(cooling_));
  }

  template <typename At>
  HWY_INLINE Vec student_exp(const At& at) const {
    return exp(cooled(at, student_, kStudentMax));
  }

  template <typename At>
  HWY_INLINE Vec teacher_exp(const At& at) const {
    return exp(cooled(at, teacher_, kTeacherMax));
  }

  template <typename At>
  HWY_INLINE Vec plain_exp(const At& at) const {
    return exp(hn::Sub(at.load(student_), splat(state_[kStudentMax])));
  }

  // log(T / S), once both are normalised.
  template <typename At>
  HWY_INLINE Vec log_ratio(const At& at) const {
    return hn::Add(hn::Sub(cooled(at, teacher_, kTeacherMax), cooled(at, student_, kStudentMax)),
                   splat(log_sum_ratio_));
  }

  template <typename At>
  HWY_INLINE Vec gap(const At& at) const {
    if (!loss_.has_mixture())
      return hn::Mul(hn::Sub(at.load(student_), at.load(teacher_)),
                     splat(loss_.is_forward_kl() ? -cooling_ : cooling_));
    // M / S = beta e^x + 1 - beta, from which e^x is taken out where it could overflow.
    const Vec x = log_ratio(at);
    const Vec beta = splat(loss_.beta);
    const Vec rest = splat(1 - loss_.beta);
    const Vec decay = exp(hn::Neg(hn::Abs(x)));
    const auto is_above = hn::Gt(x, splat(0));
    const Vec inside = hn::IfThenElse(is_above, hn::MulAdd(rest, decay, beta), hn::MulAdd(beta, decay, rest));
    return hn::Neg(hn::Add(hn::IfThenElseZero(is_above, x), hn::Log(kFloats, inside)));
  }

  template <typename At>
  HWY_INLINE Vec gap_term(const At& at, Vec student_exps) const {
    if (loss_.is_forward_kl()) return teacher_exp(at);
    return hn::Mul(student_exps, hn::Sub(gap(at), splat(state_[kMeanGap])));
  }

  template <typename At>
  HWY_INLINE Vec through_cap(const At& at, Vec grad) const {
    if (cap_ == 0) return grad;
    const Vec squashed = hn::Mul(at.load(student_), splat(1 / cap_));
    return hn::Mul(grad, hn::NegMulAdd(squashed, squashed, splat(1)));
  }

  Divergence loss_;
  float cap_;
  float cooling_;
  int64_t ids_;
  int64_t label_;
  const float* student_;
  const float* teacher_;
  float* state_;
  float log_sum_ratio_;  // Of use only in a sweep that does not normalise.
};

HWY_INLINE void update_running(const Divergence& loss, const TermFactors& shrinks, float shift, float* running,
                               int64_t width) {
  for (int64_t term = 0; term < loss.terms(); ++term) {
    float* const sums = running + term * width;
    if (shrinks[term] == 1) continue;
    each_vector(width, [&](auto at) HWY_ATTR { at.store(hn::Mul(at.load(sums), splat(shrinks[term])), sums); });
  }
  if (loss.is_forward_kl()) return;
  float* const of_gaps = running + kGapTerm * width;
  each_vector(width, [&](auto at) HWY_ATTR {
    at.store(hn::NegMulAdd(at.load(running + kStudentTerm * width), splat(shift), at.load(of_gaps)), of_gaps);
  });
}

void divergence_rows(const DivergenceTile& tile, const DivergenceSweep& sweep, int64_t begin, int64_t end) {
  for (int64_t row = begin; row < end; ++row) {
    const TokenPair pair(tile, row);
    const TermFactors shrinks = sweep.normalises ? pair.normalise() : TermFactors{1, 1, 1};
    if (!sweep.measures) continue;
    const float shift = pair.measure(shrinks[kGapTerm]);
    if (!sweep.terms) continue;
    with_activation_type(sweep.terms.type, [&]<typename T>(T) HWY_ATTR { pair.write_terms(sweep.terms.row<T>(row)); });
    update_running(tile.loss, shrinks, shift, sweep.running.row<float>(row), sweep.running.cols / tile.loss.terms());
  }
}

void divergence_gradient_rows(const DivergenceTile& tile, const Matrix& scales, const Matrix& out, int64_t begin,
                              int64_t end) {
  with_activation_type(out.type, [&]<typename T>(T) HWY_ATTR {
    for (int64_t row = begin; row < end; ++row)
      TokenPair(tile, row).write_gradient(scales.row<float>(row), out.row<T>(row));
  });
}

}  // namespace
}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtune::ops::tuned {

HWY_EXPORT(divergence_rows);
HWY_EXPORT(divergence_gradient_rows);

namespace {

double finished_divergence(const Divergence& loss, const float* state) {
  if (loss.has_mixture()) return double{loss.beta} * state[kTeacherKl] + (1.0 - loss.beta) * state[kMeanGap];
  // The student's log-sum-exp less the teacher's.
  const double offset = (double{state[kStudentMax]} - state[kTeacherMax]) / loss.temperature +
                        std::log(double{state[kStudentSum]} / state[kTeacherSum]);
  return state[kMeanGap] + (loss.is_forward_kl() ? offset : -offset);
}

}  // namespace

void TunedKernels::divergence_tile(const DivergenceTile& tile, const DivergenceSweep& sweep) {
  parallel_rows(tile.student.rows, tile.student.cols,
                [&](int64_t begin, int64_t end) { HWY_DYNAMIC_DISPATCH(divergence_rows)(tile, sweep, begin, end); });
}

void TunedKernels::divergence_result(const DivergenceResult& call) {
  const Divergence& loss = call.loss;
  const float of_divergence = loss.teacher_weight / loss.temperature * (loss.has_mixture() ? 1 - loss.beta : 1);
  for (int64_t row = 0; row < call.state.rows; ++row) {
    const float* state = call.state.row<float>(row);
    const float plain_sum = state[loss.has_plain_softmax() ? kPlainSum : kStudentSum];
    const double log_prob = double{state[kLabelLogit]} - state[kStudentMax] - std::log(double{plain_sum});
    *call.values.row<float>(row) =
        static_cast<float>(loss.label_weight() * log_prob - loss.teacher_weight * finished_divergence(loss, state));
    if (!call.scales) continue;

    float* scales = call.scales.row<float>(row);
    std::fill_n(scales, loss.terms(), 0);
    if (loss.is_forward_kl()) scales[kStudentTerm] = of_divergence / state[kStudentSum];
    scales[kGapTerm] = of_divergence / (loss.is_forward_kl() ? -state[kTeacherSum] : state[kStudentSum]);
    scales[loss.has_plain_softmax() ? kPlainTerm : kStudentTerm] += loss.label_weight() / plain_sum;
    const float squashed = call.cap == 0 ? 0 : state[kLabelLogit] / call.cap;
    scales[loss.terms()] = -loss.label_weight() * (1 - squashed * squashed);
  }
}

void TunedKernels::divergence_gradient(const DivergenceTile& tile, Matrix scales, Matrix out) {
  parallel_rows(out.rows, out.cols, [&](int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(divergence_gradient_rows)(tile, scales, out, begin, end);
  });
}

}  // namespace shardtune::ops::tuned
#endif
