#include "ops/portable/portable_kernels.h"

namespace shardtune::ops::portable {
namespace {

at::Tensor slope_of_cap(const at::Tensor& capped, float cap) { return capped.div(cap).square_().neg_().add_(1); }

// A finished softmax in fp64, relative to its max.
struct Finished {
  explicit Finished(const at::Tensor& state)
      : target(state.narrow(1, kTargetLogit, 1).to(at::kDouble).sub_(state.narrow(1, kMaxLogit, 1))),
        sum(target.exp().add_(state.narrow(1, kOthersSum, 1))) {}

  at::Tensor target;
  at::Tensor sum;
};

}  // namespace

void PortableKernels::soft_cap(Matrix values, float cap) { view_(values).div_(cap).tanh_().mul_(cap); }

void PortableKernels::soft_cap_backward(Matrix capped, float cap, Matrix grad) {
  view_(grad).mul_(slope_of_cap(view_(capped), cap));
}

void PortableKernels::softmax_tile(Matrix logits, int64_t first_id, Matrix targets, Matrix state, Matrix others,
                                   Matrix running) {
  const at::Tensor tile = view_(logits);
  const at::Tensor max = view_(state.col_range(kMaxLogit, 1));
  const at::Tensor target_logit = view_(state.col_range(kTargetLogit, 1));
  const at::Tensor wanted = view_(targets).to(at::kLong).sub_(first_id);
  const at::Tensor column = wanted.clamp(0, logits.cols - 1);
  const at::Tensor is_here = column.eq(wanted);
  const at::Tensor new_max = max.maximum(tile.amax(1, /*keepdim=*/true));
  const at::Tensor shrink = max.sub(new_max).exp_();
  const at::Tensor exps = tile.sub(new_max).exp_();
  exps.scatter_(1, column, exps.gather(1, column).masked_fill_(is_here, 0));

  target_logit.copy_(tile.gather(1, column).where(is_here, target_logit));
  view_(state.col_range(kOthersSum, 1)).mul_(shrink).add_(exps.sum(1, /*keepdim=*/true));
  max.copy_(new_max);
  if (others) view_(others).copy_(exps);
  if (running) view_(running).mul_(shrink);
}

void PortableKernels::softmax_log_probs(Matrix state, Matrix out) {
  if (out.size() == 0) return;
  const Finished softmax(view_(state));
  view_(out).copy_(softmax.target.sub(softmax.sum.log()));
}

void PortableKernels::softmax_scales(const SoftmaxScales& call) {
  if (call.state.size() == 0) return;
  const auto part = [&](SoftmaxState column) { return view_(call.state.col_range(column, 1)); };
  const at::Tensor scale = Finished(view_(call.state)).sum.reciprocal().to(at::kFloat).mul_(view_(call.weights));
  view_(call.of_others).copy_(call.max_then ? view_(call.max_then).sub(part(kMaxLogit)).exp_().mul_(scale) : scale);
  if (!call.of_target) return;
  view_(call.of_target).copy_(scale.neg().mul_(part(kOthersSum)));
  if (call.cap != 0) view_(call.of_target).mul_(slope_of_cap(part(kTargetLogit), call.cap));
}

}  // namespace shardtune::ops::portable
