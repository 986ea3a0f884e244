#include "ops/divergence.h"

#include <cmath>
#include <vector>

#include "ops/portable/portable_kernels.h"

namespace shardtune::ops::portable {
namespace {

// A tile's logits and its tokens' state as tensors, from which every quantity is [tokens, ids] or [tokens, 1].
class SoftmaxPair {
 public:
  SoftmaxPair(const DivergenceTile& tile, const TensorViewer& view)
      : tile_(tile), student_(view(tile.student)), teacher_(view(tile.teacher)), state_(view(tile.state)) {
    const at::Tensor wanted = view(tile.labels).to(at::kLong).sub_(tile.first_id);
    label_ = wanted.clamp(0, tile.student.cols - 1);
    has_label_ = label_.eq(wanted);
  }

  at::Tensor state(DivergenceState column) const { return state_.narrow(1, column, 1); }
  at::Tensor student_exps() const { return cooled(student_, kStudentMax).exp_(); }
  at::Tensor teacher_exps() const { return cooled(teacher_, kTeacherMax).exp_(); }
  at::Tensor plain_exps() const { return student_.sub(state(kStudentMax)).exp_(); }

  // Takes the tile into the maxima and sums. Returns what that multiplies the earlier tiles' terms by.
  std::vector<at::Tensor> normalise() const {
    const at::Tensor student_drop = raise(kStudentMax, student_);
    const at::Tensor student_shrink = student_drop.div(tile_.loss.temperature).exp_();
    const at::Tensor teacher_shrink = raise(kTeacherMax, teacher_).div_(tile_.loss.temperature).exp_();
    state(kStudentSum).mul_(student_shrink).add_(student_exps().sum(1, /*keepdim=*/true));
    state(kTeacherSum).mul_(teacher_shrink).add_(teacher_exps().sum(1, /*keepdim=*/true));
    state(kLabelLogit).copy_(student_.gather(1, label_).where(has_label_, state(kLabelLogit)));
    std::vector shrinks = {student_shrink, tile_.loss.is_forward_kl() ? teacher_shrink : student_shrink};
    if (!tile_.loss.has_plain_softmax()) return shrinks;
    state(kPlainSum).mul_(shrinks.emplace_back(student_drop.exp())).add_(plain_exps().sum(1, /*keepdim=*/true));
    return shrinks;
  }

  // log(T / S), once both are normalised.
  at::Tensor log_ratio() const {
    return cooled(teacher_, kTeacherMax)
        .sub_(cooled(student_, kStudentMax))
        .add_(state(kStudentSum).div(state(kTeacherSum)).log_());
  }

  at::Tensor gaps() const {
    const Divergence& loss = tile_.loss;
    if (!loss.has_mixture())
      return student_.sub(teacher_).div_(loss.is_forward_kl() ? -loss.temperature : loss.temperature);
    const at::Tensor of_teacher = log_ratio().add_(std::log(loss.beta));
    return of_teacher.logaddexp(of_teacher.new_full({1, 1}, std::log1p(-loss.beta))).neg_();
  }

  // Before the cap's slope.
  at::Tensor term(int64_t which) const {
    if (which == kStudentTerm) return student_exps();
    if (which == kPlainTerm) return plain_exps();
    return tile_.loss.is_forward_kl() ? teacher_exps() : gaps().sub_(state(kMeanGap)).mul_(student_exps());
  }

  at::Tensor through_cap(const at::Tensor& grad) const {
    return tile_.cap == 0 ? grad : grad.mul_(student_.div(tile_.cap).square_().neg_().add_(1));
  }

  void add_at_labels(const at::Tensor& values, const at::Tensor& out) const {
    out.scatter_(1, label_, out.gather(1, label_).add_(values.mul(has_label_)));
  }

 private:
  at::Tensor cooled(const at::Tensor& logits, DivergenceState max) const {
    return logits.sub(state(max)).div_(tile_.loss.temperature);
  }

  // Returns the old max less the new.
  at::Tensor raise(DivergenceState max, const at::Tensor& logits) const {
    const at::Tensor new_max = state(max).maximum(logits.amax(1, /*keepdim=*/true));
    at::Tensor drop = state(max).sub(new_max);
    state(max).copy_(new_max);
    return drop;
  }

  const DivergenceTile& tile_;
  at::Tensor student_;
  at::Tensor teacher_;
  at::Tensor state_;
  at::Tensor label_;  // Its column, if it has one.
  at::Tensor has_label_;
};

// Takes the tile into the mean gap, and returns how far that moves it.
at::Tensor measure_gaps(const SoftmaxPair& pair, const Divergence& loss) {
  const at::Tensor gaps = pair.gaps();
  if (loss.has_mixture()) {
    const at::Tensor sum = pair.log_ratio().add_(gaps).mul_(pair.teacher_exps()).sum(1, /*keepdim=*/true);
    pair.state(kTeacherKl).add_(sum.div(pair.state(kTeacherSum)));
  }
  const at::Tensor weights = loss.is_forward_kl() ? pair.teacher_exps() : pair.student_exps();
  const at::Tensor total = pair.state(kGapWeight).add_(weights.sum(1, /*keepdim=*/true));
  const at::Tensor pull = gaps.sub_(pair.state(kMeanGap)).mul_(weights).sum(1, /*keepdim=*/true);
  at::Tensor shift = pull.div(total).masked_fill_(total.eq(0), 0);
  pair.state(kMeanGap).add_(shift);
  return shift;
}

}  // namespace

void PortableKernels::divergence_tile(const DivergenceTile& tile, const DivergenceSweep& sweep) {
  if (tile.student.size() == 0) return;
  const SoftmaxPair pair(tile, view_);
  const std::vector<at::Tensor> shrinks = sweep.normalises ? pair.normalise() : std::vector<at::Tensor>();
  if (!sweep.measures) return;
  if (sweep.normalises) pair.state(kGapWeight).mul_(shrinks[kGapTerm]);
  const at::Tensor shift = measure_gaps(pair, tile.loss);
  if (!sweep.terms) return;

  const int64_t ids = tile.student.cols;
  const int64_t width = sweep.running.cols / tile.loss.terms();
  const auto running = [&](int64_t term) { return view_(sweep.running.col_range(term * width, width)); };
  for (int64_t term = 0; term < tile.loss.terms(); ++term) {
    view_(sweep.terms.col_range(term * ids, ids)).copy_(pair.through_cap(pair.term(term)));
    if (sweep.normalises) running(term).mul_(shrinks[term]);
  }
  if (!tile.loss.is_forward_kl()) running(kGapTerm).sub_(running(kStudentTerm).mul(shift));
}

void PortableKernels::divergence_result(const DivergenceResult& call) {
  if (call.state.size() == 0) return;
  const Divergence& loss = call.loss;
  const at::Tensor all = view_(call.state).to(at::kDouble);
  const auto state = [&](DivergenceState column) { return all.narrow(1, column, 1); };
  const at::Tensor plain_sum = state(loss.has_plain_softmax() ? kPlainSum : kStudentSum);
  // The student's log-sum-exp less the teacher's.
  const at::Tensor offset = state(kStudentMax)
                                .sub(state(kTeacherMax))
                                .div_(loss.temperature)
                                .add_(state(kStudentSum).div(state(kTeacherSum)).log_());
  const at::Tensor divergence = loss.has_mixture()
                                    ? state(kMeanGap).mul(1 - loss.beta).add_(state(kTeacherKl), loss.beta)
                                    : state(kMeanGap).add(offset, loss.is_forward_kl() ? 1 : -1);
  const at::Tensor log_prob = state(kLabelLogit).sub(state(kStudentMax)).sub_(plain_sum.log());
  view_(call.values).copy_(log_prob.mul(loss.label_weight()).sub_(divergence, loss.teacher_weight));
  if (!call.scales) return;

  const auto scale = [&](int64_t term) { return view_(call.scales.col_range(term, 1)); };
  const double of_divergence = loss.teacher_weight / loss.temperature * (loss.has_mixture() ? 1 - loss.beta : 1);
  const at::Tensor per_student = state(kStudentSum).reciprocal().mul_(of_divergence);
  view_(call.scales).zero_();
  if (loss.is_forward_kl()) scale(kStudentTerm).copy_(per_student);
  scale(kGapTerm).copy_(loss.is_forward_kl() ? state(kTeacherSum).reciprocal().mul_(-of_divergence) : per_student);
  scale(loss.has_plain_softmax() ? kPlainTerm : kStudentTerm)
      .add_(plain_sum.reciprocal().to(at::kFloat), loss.label_weight());
  scale(loss.terms()).fill_(-loss.label_weight());
  if (call.cap != 0) scale(loss.terms()).mul_(state(kLabelLogit).div(call.cap).square_().neg_().add_(1).to(at::kFloat));
}

void PortableKernels::divergence_gradient(const DivergenceTile& tile, Matrix scales, Matrix out) {
  if (out.size() == 0) return;
  const SoftmaxPair pair(tile, view_);
  const auto scale = [&](int64_t term) { return view_(scales.col_range(term, 1)); };
  const at::Tensor grad = pair.term(kStudentTerm).mul_(scale(kStudentTerm));
  for (int64_t term = kGapTerm; term < tile.loss.terms(); ++term) grad.add_(pair.term(term).mul_(scale(term)));
  pair.add_at_labels(scale(tile.loss.terms()), pair.through_cap(grad));
  view_(out).copy_(grad);
}

}  // namespace shardtune::ops::portable
