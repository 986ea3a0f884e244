// The gradient norm and the optimizers, which give the same bits on every CPU: only correctly rounded operations, in a
// fixed order. The build forbids fusing multiplies with adds in this file.
#include <memory>

#include "ops/tuned/parallel.h"
#include "ops/tuned/tuned_kernels.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/tuned/update.cc"
#include <hwy/foreach_target.h>

#include "ops/tuned/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardtune::ops::tuned::HWY_NAMESPACE {
namespace {

// Each block is summed in 16 fixed lanes of fp64, in which a float's square is exact, and then pairwise.
void sum_block_squares(const float* values, int64_t count, ExactSum& sum) {
  constexpr int64_t kFixedLanes = 16;
  const hn::CappedTag<double, 8> doubles;
  const hn::Rebind<float, decltype(doubles)> floats;
  constexpr int64_t kWidth = hn::MaxLanes(doubles);
  for (const float* block = values; block < values + count; block += kBlockElements) {
    double lanes[kFixedLanes];
    for (int64_t lane = 0; lane < kFixedLanes; lane += kWidth) {
      auto squares = hn::Zero(doubles);
      for (int64_t i = lane; i < kBlockElements; i += kFixedLanes) {
        const auto x = hn::PromoteTo(doubles, hn::LoadU(floats, block + i));
        squares = hn::MulAdd(x, x, squares);
      }
      hn::StoreU(squares, doubles, lanes + lane);
    }
    for (int64_t half = kFixedLanes / 2; half > 0; half /= 2) {
      for (int64_t lane = 0; lane < half; ++lane) lanes[lane] += lanes[lane + half];
    }
    sum.add(lanes[0]);
  }
}

HWY_INLINE Vec clipped_and_decayed(Vec grad, Vec weight, float grad_scale, float l2) {
  const Vec clipped = hn::Mul(grad, splat(grad_scale));
  return l2 == 0 ? clipped : hn::Add(clipped, hn::Mul(weight, splat(l2)));
}

void sgd_range(const SgdTile& tile, const SgdStep& constants, int64_t begin, int64_t end) {
  const SgdStep step = constants;
  float* weights = tile.weight.row<float>(0) + begin;
  const float* grads = tile.grad.row<float>(0) + begin;
  float* velocities = tile.velocity ? tile.velocity.row<float>(0) + begin : nullptr;
  auto* rounded = tile.rounded ? tile.rounded.row<hwy::bfloat16_t>(0) + begin : nullptr;
  each_vector(end - begin, [&](auto at) HWY_ATTR {
    Vec change = clipped_and_decayed(at.load(grads), at.load(weights), step.grad_scale, step.l2);
    if (velocities != nullptr) {
      const Vec velocity = hn::Add(hn::Mul(at.load(velocities), splat(step.momentum)), change);
      at.store(velocity, velocities);
      change = step.nesterov ? hn::Add(change, hn::Mul(velocity, splat(step.momentum))) : velocity;
    }
    const Vec weight = hn::Sub(at.load(weights), hn::Mul(change, splat(step.rate)));
    at.store(weight, weights);
    if (rounded != nullptr) at.store(weight, rounded);
  });
}

void adamw_range(const AdamWTile& tile, const AdamWStep& constants, int64_t begin, int64_t end) {
  const AdamWStep step = constants;  // A local copy cannot alias the stores, and so stays in registers.
  float* weights = tile.weight.row<float>(0) + begin;
  const float* grads = tile.grad.row<float>(0) + begin;
  float* means = tile.mean.row<float>(0) + begin;
  float* mean_squares = tile.mean_square.row<float>(0) + begin;
  auto* rounded = tile.rounded ? tile.rounded.row<hwy::bfloat16_t>(0) + begin : nullptr;
  each_vector(end - begin, [&](auto at) HWY_ATTR {
    const Vec grad = clipped_and_decayed(at.load(grads), at.load(weights), step.grad_scale, step.l2);
    const Vec mean = hn::Add(at.load(means), hn::Mul(hn::Sub(grad, at.load(means)), splat(step.one_minus_beta1)));
    const Vec mean_square = hn::Add(hn::Mul(at.load(mean_squares), splat(step.beta2)),
                                    hn::Mul(hn::Mul(grad, grad), splat(step.one_minus_beta2)));
    const Vec divisor = hn::Add(hn::Mul(hn::Sqrt(mean_square), splat(step.root_correction)), splat(step.eps));
    const Vec weight =
        hn::Sub(hn::Mul(at.load(weights), splat(step.decay)), hn::Div(hn::Mul(mean, splat(step.step_size)), divisor));
    at.store(mean, means);
    at.store(mean_square, mean_squares);
    at.store(weight, weights);
    if (rounded != nullptr) at.store(weight, rounded);
  });
}

}  // namespace
}  // namespace shardtune::ops::tuned::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardtune::ops::tuned {

HWY_EXPORT(sum_block_squares);
HWY_EXPORT(adamw_range);
HWY_EXPORT(sgd_range);

void TunedKernels::sum_squares(Matrix values, ExactSum& sum) {
  expect(values.contiguous() && values.size() % kBlockElements == 0, "whole blocks");
  const std::span sums(per_thread_.get<ExactSum>(thread_count()), thread_count());
  std::ranges::uninitialized_fill(sums, ExactSum());
  parallel_ranges(values.size(), kElementsPerTask, [&](int64_t begin, int64_t end) {
    HWY_DYNAMIC_DISPATCH(sum_block_squares)(values.row<float>(0) + begin, end - begin, sums[thread_index()]);
  });
  for (const ExactSum& part : sums) sum.add(part);
}

void TunedKernels::adamw(const AdamWTile& tile, const AdamWStep& step) {
  expect(!tile.rounded || tile.rounded.type == DType::kBF16, "weights rounded to bf16");
  parallel_ranges(tile.weight.size(), kElementsPerTask,
                  [&](int64_t begin, int64_t end) { HWY_DYNAMIC_DISPATCH(adamw_range)(tile, step, begin, end); });
}

void TunedKernels::sgd(const SgdTile& tile, const SgdStep& step) {
  expect(!tile.rounded || tile.rounded.type == DType::kBF16, "weights rounded to bf16");
  parallel_ranges(tile.weight.size(), kElementsPerTask,
                  [&](int64_t begin, int64_t end) { HWY_DYNAMIC_DISPATCH(sgd_range)(tile, step, begin, end); });
}

}  // namespace shardtune::ops::tuned
#endif
