#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>

#include <algorithm>
#include <limits>
#include <vector>

#include "ops/portable/portable_kernels.h"

namespace shardtune::ops::portable {
namespace {

constexpr float kLargestFloat = std::numeric_limits<float>::max();

// Some rows of a call. A token's gap is how far its logit lies below the row's largest.
struct SampledRows {
  const TensorViewer& view;
  std::span<const RowSampling> rows;

  template <typename T>
  at::Tensor upload(const std::vector<T>& values) const {
    const at::Tensor on_host = view(host_matrix(std::span(values), std::ssize(values)));
    return on_host.to(on_host.options().device(view.device), /*non_blocking=*/false, /*copy=*/true);
  }

  // [rows, 1]
  template <typename T, typename Get>
  at::Tensor column(const Get& get) const {
    std::vector<T> values;
    for (const RowSampling& row : rows) values.push_back(static_cast<T>(std::invoke(get, row)));
    return upload(values);
  }

  at::Tensor penalised(const at::Tensor& logits) const {
    std::vector<int32_t> places;
    for (int64_t first = 0; const RowSampling& row : rows) {
      for (size_t i = 0; row.repetition_penalty != 1 && i < row.seen.size(); ++i)
        places.push_back(static_cast<int32_t>(first + row.seen[i]));
      first += logits.size(1);
    }
    if (places.empty()) return logits;
    const at::Tensor is_seen = logits.new_zeros(logits.sizes(), at::kBool);
    is_seen.view(-1).index_fill_(0, upload(places).view(-1).to(at::kLong), 1);
    const at::Tensor penalty = column<float>(&RowSampling::repetition_penalty);
    const at::Tensor lowered = logits.mul(penalty).where(logits.lt(0), logits.div(penalty));
    return lowered.clamp_(-kLargestFloat, kLargestFloat).where(is_seen, logits);
  }

  // The widest gap that top-k and top-p keep, [rows, 1].
  at::Tensor widest_kept(const at::Tensor& gaps, const at::Tensor& weights) const {
    const int64_t ids = gaps.size(1);
    const auto [sorted, order] = gaps.sort(1);
    const auto last_kept = [&](const RowSampling& row) { return (row.top_k > 0 ? std::min(row.top_k, ids) : ids) - 1; };
    const at::Tensor by_count = sorted.gather(1, column<int32_t>(last_kept).to(at::kLong));
    const at::Tensor sums = weights.gather(1, order).masked_fill_(sorted.gt(by_count), 0).cumsum(1, at::kDouble);
    const at::Tensor top_p = column<float>(&RowSampling::top_p);
    const at::Tensor too_few = sums.lt(sums.narrow(1, ids - 1, 1).mul(top_p)).sum(1, /*keepdim=*/true);
    return sorted.gather(1, too_few.clamp_max_(ids - 1)).where(top_p.lt(1), by_count);
  }

  // The race's times, as ops/sampling.h has them.
  at::Tensor times(int64_t ids) const {
    const auto word = [&](int shift) {
      const auto get = [&](const RowSampling& row) { return row.key >> shift; };
      return column<int32_t>(get).to(at::kLong).bitwise_and_(kWordMask);
    };
    const at::Tensor low = word(0);
    const at::Tensor spread =
        at::arange(ids, low.options()).mul_(int64_t{noise::kColumnStride}).bitwise_and_(kWordMask);
    const at::Tensor bits = mix(mix(low.bitwise_xor(spread)).bitwise_xor_(word(32))).bitwise_right_shift_(1);
    return bits.to(at::kFloat).add_(0.5).mul_(0x1p-31).clamp_max_(race::kLargestUniform).neg_().log1p_().neg_();
  }

  at::Tensor draw(const at::Tensor& gaps, const at::Tensor& weights) const {
    at::Tensor likeliest = gaps.argmin(1, /*keepdim=*/true);
    if (std::ranges::all_of(rows, &RowSampling::is_greedy)) return likeliest;
    const at::Tensor speeds = weights.div(times(gaps.size(1)));
    if (std::ranges::any_of(rows, [](const RowSampling& row) { return row.top_k > 0 || row.top_p < 1; }))
      speeds.masked_fill_(gaps.gt(widest_kept(gaps, weights)), 0);
    return likeliest.where(column<int32_t>(&RowSampling::is_greedy).ne(0), speeds.argmax(1, /*keepdim=*/true));
  }

  at::Tensor sample(const at::Tensor& logits) const {
    const at::Tensor values = penalised(logits);
    const at::Tensor gaps = values.amax(1, /*keepdim=*/true).sub(values).clamp_max_(kLargestFloat);
    const at::Tensor costs = gaps.mul(column<float>(&RowSampling::inverse_temperature)).clamp_max_(kLargestFloat);
    const at::Tensor weights = costs.neg().exp_();
    const at::Tensor sum = weights.sum(1, /*keepdim=*/true);
    const at::Tensor entropy = weights.mul(costs).sum(1, /*keepdim=*/true).div_(sum).add_(sum.log());
    const at::Tensor id = draw(gaps, weights);
    const at::Tensor is_spoilt = logits.isfinite().all(1, /*keepdim=*/true).logical_not_();
    return at::cat({id.to(at::kFloat).masked_fill_(is_spoilt, -1), costs.gather(1, id).add_(sum.log()).neg_(), entropy},
                   1);
  }
};

}  // namespace

void PortableKernels::sample_tokens(Matrix logits, std::span<const RowSampling> rows, Matrix out) {
  const int64_t at_once = std::max<int64_t>(kSampledAtOnce / logits.cols, 1);
  for (int64_t first = 0; first < logits.rows; first += at_once) {
    const int64_t count = std::min(at_once, logits.rows - first);
    const SampledRows some{view_, rows.subspan(first, count)};
    view_(out.row_range(first, count)).copy_(some.sample(view_(logits.row_range(first, count))));
  }
}

}  // namespace shardtune::ops::portable
