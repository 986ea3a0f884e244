#include <algorithm>
#include <limits>

#include "ops/portable/portable_kernels.h"
#include "ops/portable/unfolded_trees.h"

namespace shardtune::ops::portable {
namespace {

// Scores exist for this many queries at a time.
constexpr int64_t kQueryBlock = 128;

// Some rows of a matrix as [key heads, heads that share one, rows, width], so that matmuls broadcast.
at::Tensor by_head(const at::Tensor& matrix, int64_t first, int64_t rows, int64_t key_heads, int64_t width) {
  return matrix.narrow(0, first, rows).unflatten(1, {key_heads, -1, width}).permute({1, 2, 0, 3});
}

// A block of one segment's queries, with all the keys that any of them sees.
struct QueryBlock {
  const TensorViewer& view;
  const Attention& call;
  Segment rows;
  int64_t first_position;  // Of its first key.

  int64_t key_heads() const { return call.key.cols / call.head_dim; }
  at::Tensor queries_of(const Matrix& matrix, int64_t width) const {
    return by_head(view(matrix), rows.first_query, rows.queries, key_heads(), width);
  }
  at::Tensor keys_of(const at::Tensor& matrix) const {
    return by_head(matrix, rows.first_key, rows.keys, key_heads(), call.head_dim);
  }
  at::Tensor read_queries(const Matrix& matrix) const { return queries_of(matrix, call.head_dim).to(at::kFloat); }
  at::Tensor read_keys(const Matrix& matrix) const { return keys_of(view(matrix)).to(at::kFloat); }

  // Scaled and capped.
  at::Tensor all_scores() const {
    const at::Tensor scores = read_queries(call.query).matmul(read_keys(call.key).mT()).mul_(call.scale);
    return call.score_cap == 0 ? scores : scores.div_(call.score_cap).tanh_().mul_(call.score_cap);
  }

  // Multiplies by dropout's factors, if there are any.
  at::Tensor dropped(const at::Tensor& values) const {
    if (call.dropout == 0) return values;
    const int64_t heads = call.log_sum_exp.cols;
    const at::Tensor keys = view(call.draw.keys.row_range(rows.first_query, rows.queries));
    const at::Tensor draws = draw_uniform(keys, call.draw.site, rows.keys * heads, first_position * heads);
    const at::Tensor factors = draws.ge_(call.dropout).mul_(1 / (1 - call.dropout));
    return values.mul(factors.view({rows.queries, rows.keys, key_heads(), -1}).permute({2, 3, 0, 1}));
  }

  at::Tensor masked(const at::Tensor& scores) const {
    const at::Tensor all = scores.new_ones({rows.queries, rows.keys}, at::kBool);
    const int64_t own_key = rows.keys - rows.queries;
    const at::Tensor hidden = all.triu(own_key + 1);
    if (call.window > 0) hidden.logical_or_(all.tril(own_key - call.window));
    return scores.masked_fill(hidden, -std::numeric_limits<float>::infinity());
  }
};

template <typename Visit>
void for_each_block(const TensorViewer& view, const Attention& call, const Visit& visit) {
  for (const Segment& segment : call.segments) {
    for (int64_t done = 0; done < segment.queries; done += kQueryBlock) {
      const int64_t queries = std::min(kQueryBlock, segment.queries - done);
      const int64_t position = segment.keys - segment.queries + done;
      const int64_t unseen = call.window > 0 ? std::max<int64_t>(position - call.window + 1, 0) : 0;
      visit(QueryBlock{view,
                       call,
                       {segment.first_query + done, queries, segment.first_key + unseen, position + queries - unseen},
                       unseen});
    }
  }
}

}  // namespace

void PortableKernels::attention(const Attention& call) {
  if (has_branches(call.segments)) return attend_unfolded(*this, call);
  for_each_block(view_, call, [&](const QueryBlock& block) {
    const at::Tensor scores = block.masked(block.all_scores());
    block.queries_of(call.log_sum_exp, 1).copy_(scores.logsumexp(-1, /*keepdim=*/true));
    block.queries_of(call.out, call.head_dim)
        .copy_(block.dropped(scores.softmax(-1)).matmul(block.read_keys(call.value)));
  });
}

void PortableKernels::attention_backward(const Attention& call, const AttentionGradients& grads) {
  if (has_branches(call.segments)) return attend_unfolded_backward(*this, call, grads);
  const at::Tensor grad_key = view_(grads.key).new_zeros({grads.key.rows, grads.key.cols}, at::kFloat);
  const at::Tensor grad_value = grad_key.clone();
  for_each_block(view_, call, [&](const QueryBlock& block) {
    const at::Tensor scores = block.all_scores();
    const at::Tensor probs = block.masked(scores).sub_(block.queries_of(call.log_sum_exp, 1)).exp_();
    const at::Tensor grad_out = block.read_queries(grads.out);
    const at::Tensor expected = grad_out.mul(block.read_queries(call.out)).sum(-1, /*keepdim=*/true);
    const at::Tensor grad_scores =
        block.dropped(grad_out.matmul(block.read_keys(call.value).mT())).sub_(expected).mul_(probs).mul_(call.scale);
    if (call.score_cap != 0) grad_scores.mul_(scores.div(call.score_cap).square_().neg_().add_(1));
    block.queries_of(grads.query, call.head_dim).copy_(grad_scores.matmul(block.read_keys(call.key)));
    block.keys_of(grad_key).add_(grad_scores.mT().matmul(block.read_queries(call.query)).sum(1, /*keepdim=*/true));
    block.keys_of(grad_value).add_(block.dropped(probs).mT().matmul(grad_out).sum(1, /*keepdim=*/true));
  });
  view_(grads.key).copy_(grad_key);
  view_(grads.value).copy_(grad_value);
}

void PortableKernels::attention_sinks(const Attention& call, Matrix sinks) {
  if (call.out.rows == 0) return;
  const at::Tensor of_keys = view_(call.log_sum_exp);
  view_(call.out).unflatten(1, {-1, call.head_dim}).mul_(of_keys.sub(view_(sinks)).sigmoid_().unsqueeze(2));
  of_keys.copy_(of_keys.logaddexp(view_(sinks)));
}

// As for any key, the score's gradient is P (dP - dO . O), and here dP is 0.
void PortableKernels::attention_sinks_backward(const Attention& call, Matrix sinks, Matrix grad_out,
                                               Matrix grad_sinks) {
  if (call.out.rows == 0) return;
  const at::Tensor expected = view_.fp32(grad_out).mul(view_(call.out)).unflatten(1, {-1, call.head_dim}).sum(2);
  view_(grad_sinks).sub_(view_(sinks).sub(view_(call.log_sum_exp)).exp_().mul_(expected).sum(0, /*keepdim=*/true));
}

}  // namespace shardtune::ops::portable
