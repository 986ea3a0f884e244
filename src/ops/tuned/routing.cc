// A few hundred scores for each token, which cost too little beside its experts to need vectors.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <vector>

#include "ops/tuned/parallel.h"
#include "ops/tuned/tuned_kernels.h"

namespace shardtune::ops::tuned {
namespace {

constexpr float kNever = -std::numeric_limits<float>::infinity();

// The places of the `count` largest values, the largest first. Of equals, the earlier wins.
std::span<const int32_t> largest_of(std::span<const float> values, int64_t count, std::vector<int32_t>& order) {
  order.resize(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::partial_sort(order, order.begin() + count, [&](int32_t first, int32_t second) {
    return values[first] > values[second] || (values[first] == values[second] && first < second);
  });
  return std::span(order).first(count);
}

// Routes tokens one at a time.
class TokenRouter {
 public:
  explicit TokenRouter(const Routing& call)
      : call_(call), rule_(call.rule), scores_(call.logits.cols), work_(call.logits.cols), strengths_(rule_.groups) {}

  void forward(int64_t token) {
    score(token);
    for (size_t expert = 0; expert < scores_.size(); ++expert) {
      const float merit = scores_[expert] + (call_.choice_bias ? call_.choice_bias.row<float>(0)[expert] : 0);
      work_[expert] = std::isnan(merit) ? kNever : merit;
      if (call_.shares) call_.shares.row<float>(0)[expert] += scores_[expert] / all_;
    }
    close_weak_groups();
    std::ranges::copy(largest_of(work_, call_.chosen.cols, order_), call_.chosen.row<int32_t>(token));
    const float divisor = divisor_of(token);
    for (float* weight = call_.weights.row<float>(token); const int32_t expert : chosen_by(token))
      *weight++ = scores_[expert] / divisor * scale_of(expert);
  }

  void backward(int64_t token, const RoutingGradients& grads) {
    score(token);
    const float divisor = divisor_of(token);
    std::vector<float>& grad_scores = work_;
    std::ranges::fill(grad_scores, 0.0F);
    float along = 0;
    for (const float* grad = grads.weights.row<float>(token); const int32_t expert : chosen_by(token)) {
      const float part = scores_[expert] / divisor;
      if (grads.expert_scales) grads.expert_scales.row<float>(0)[expert] += *grad * part * rule_.scale;
      grad_scores[expert] = *grad++ * scale_of(expert);
      along += grad_scores[expert] * part;
    }
    if (rule_.renormalises) {
      for (const int32_t expert : chosen_by(token)) grad_scores[expert] = (grad_scores[expert] - along) / divisor;
    }
    if (grads.shares) {
      const float* slopes = grads.shares.row<float>(0);
      const float mean = weighted_by_scores(slopes) / all_;
      for (float& grad : grad_scores) grad += (*slopes++ - mean) / all_;
    }
    const bool is_softmax = rule_.score == RoutingRule::Score::kSoftmax;
    const float mean = weighted_by_scores(grad_scores.data());
    for (size_t expert = 0; expert < scores_.size(); ++expert) {
      const float grad = is_softmax ? grad_scores[expert] - mean : grad_scores[expert] * (1 - scores_[expert]);
      grads.logits.row<float>(token)[expert] = grad * scores_[expert] * rule_.logit_scale;
    }
  }

 private:
  void score(int64_t token) {
    const std::span<const float> logits(call_.logits.row<float>(token), scores_.size());
    const bool is_softmax = rule_.score == RoutingRule::Score::kSoftmax;
    const float largest = std::ranges::max(logits);
    std::ranges::transform(logits, scores_.begin(), [&](float logit) {
      return is_softmax ? std::exp((logit - largest) * rule_.logit_scale)
                        : 1 / (1 + std::exp(-logit * rule_.logit_scale));
    });
    all_ = std::accumulate(scores_.begin(), scores_.end(), 0.0F);
    if (!is_softmax) return;
    for (float& value : scores_) value /= all_;
    all_ = 1;
  }

  void close_weak_groups() {
    if (rule_.open_groups == rule_.groups) return;
    const int64_t size = std::ssize(work_) / rule_.groups;
    const auto merits_of = [&](int64_t group) { return std::span(work_).subspan(group * size, size); };
    for (int64_t group = 0; group < rule_.groups; ++group) {
      strengths_[group] = 0;
      for (const int32_t leader : largest_of(merits_of(group), rule_.group_leaders, order_))
        strengths_[group] += merits_of(group)[leader];
    }
    for (const int32_t group : largest_of(strengths_, rule_.groups, order_).subspan(rule_.open_groups))
      std::ranges::fill(merits_of(group), kNever);
  }

  std::span<const int32_t> chosen_by(int64_t token) const {
    return {call_.chosen.row<int32_t>(token), static_cast<size_t>(call_.chosen.cols)};
  }

  float divisor_of(int64_t token) const {
    float sum = 0;
    for (const int32_t expert : chosen_by(token)) sum += scores_[expert];
    return rule_.renormalises ? sum + rule_.eps : 1;
  }

  float scale_of(int32_t expert) const {
    return rule_.scale * (call_.expert_scales ? call_.expert_scales.row<float>(0)[expert] : 1);
  }

  float weighted_by_scores(const float* values) const {
    return std::inner_product(scores_.begin(), scores_.end(), values, 0.0F);
  }

  const Routing& call_;
  const RoutingRule& rule_;
  std::vector<float> scores_;
  float all_ = 0;  // Their sum.
  std::vector<float> work_;
  std::vector<float> strengths_;
  std::vector<int32_t> order_;
};

// A sum over the tokens is taken by one thread, in order.
template <typename Body>
void for_each_token(const Routing& call, bool has_sum, const Body& body) {
  constexpr int64_t kTokensPerTask = 64;
  parallel_ranges(call.logits.rows, has_sum ? call.logits.rows + 1 : kTokensPerTask, [&](int64_t begin, int64_t end) {
    TokenRouter router(call);
    for (int64_t token = begin; token < end; ++token) body(router, token);
  });
}

}  // namespace

void TunedKernels::route(const Routing& call) {
  for_each_token(call, static_cast<bool>(call.shares),
                 [](TokenRouter& router, int64_t token) { router.forward(token); });
}

void TunedKernels::route_backward(const Routing& call, const RoutingGradients& grads) {
  for_each_token(call, static_cast<bool>(grads.expert_scales),
                 [&](TokenRouter& router, int64_t token) { router.backward(token, grads); });
}

}  // namespace shardtune::ops::tuned
