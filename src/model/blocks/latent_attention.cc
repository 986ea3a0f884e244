#include "model/blocks/latent_attention.h"

namespace shardtune::model {

using ops::Matrix;
using ops::Write;

LatentAttention::LatentAttention(const LatentAttentionSettings& settings)
    : Mixer(settings.out.outputs(), settings.residual),
      settings_(settings),
      head_dim_(std::max(settings.plain_dim + settings.rotated_dim, settings.value_dim)),
      width_(settings.heads * head_dim_),
      first_(declare_linear({settings.query, settings.latent})) {
  using enum Buffer::Use;
  if (settings.query_expansion) {
    query_expander_ = declare_expander(*settings.query_expansion);
    expanded_queries_ = reserve(kScratch, settings.query_expansion->linear.outputs());
  }
  expander_ = declare_expander(settings.expansion);
  declare_output(settings.out);
  projected_ = reserve(kScratch, settings.query.outputs() + settings.latent.outputs());
  expanded_ = reserve(kScratch, settings.expansion.linear.outputs());
  heads_ = reserve(kSaved, 3 * width_);
  attended_ = reserve(kSaved, width_);
  unpadded_ = reserve(kScratch, settings.out.inputs());
  log_sum_exp_ = reserve(kSaved, settings.heads, Buffer::Type::kFp32);
  cache_ = reserve(kDecodingState, 2 * width_);
  grad_attended_ = reserve(kBackwardScratch, width_);
  grad_heads_ = reserve(kBackwardScratch, 3 * width_);
}

LatentAttention::Expander LatentAttention::declare_expander(const LatentAttentionSettings::Expansion& expansion) {
  using enum Buffer::Use;
  const int64_t rank = expansion.norm.width;
  return {declare_norm(expansion.norm),
          declare_linear({expansion.linear}),
          reserve(kSaved, rank, Buffer::Type::kFp32),
          reserve(kSaved, rank),
          reserve(kBackwardScratch, rank, Buffer::Type::kFp32),
          reserve(kBackwardScratch, rank, Buffer::Type::kFp32)};
}

Cost LatentAttention::cost(int64_t tokens) const {
  Cost own = attention_cost({settings_.heads, settings_.heads, head_dim_}, tokens);
  own.autograd = settings_.rotated_dim * tokens * bytes_of(ops::DType::kF32);  // The shared part's gradient.
  return own;
}

Matrix LatentAttention::queries_of(const BlockCall& call) const {
  return call.buffer(projected_).col_range(0, settings_.query.outputs());
}

Matrix LatentAttention::latent_of(const BlockCall& call) const {
  return call.buffer(projected_).col_range(settings_.query.outputs(), settings_.expansion.norm.width);
}

void LatentAttention::mix(const BlockCall& call) const {
  ops::Kernels& kernels = call.kernels();
  const auto expand = [&](const Expander& own, const Matrix& latent, BufferId out) {
    kernels.copy(latent, call.buffer(own.latent));
    call.norm(own.norm).forward(call.buffer(own.latent), call.buffer(own.normed));
    call.linear(own.linear).forward(call.buffer(own.normed), call.buffer(out), Write::kOverwrite);
  };
  project_input(call, first_, call.buffer(projected_));
  if (query_expander_) expand(*query_expander_, queries_of(call), expanded_queries_);
  expand(expander_, latent_of(call), expanded_);

  const Matrix heads = call.buffer(heads_);
  kernels.zero(heads);
  rearrange(call, heads, /*backward=*/false);
  kernels.rope(heads.col_range(0, 2 * width_), call.angles, /*inverse=*/false, head_dim_);
  if (const Matrix cache = call.buffer(cache_))
    call.kernels().append_to_cache(heads.col_range(width_, 2 * width_), call.segments, cache);
  kernels.attention(kernel_call(call));
}

Matrix LatentAttention::mixed(const BlockCall& call) const {
  const int64_t size = settings_.value_dim;
  call.kernels().copy_heads({call.buffer(attended_), 0, head_dim_}, {call.buffer(unpadded_), 0, size}, settings_.heads,
                            size);
  return call.buffer(unpadded_);
}

void LatentAttention::mix_backward(const BlockCall& call, const Matrix& grad_mixed, const Matrix& grad_in) const {
  ops::Kernels& kernels = call.kernels();
  const Matrix grad_attended = call.buffer(grad_attended_);
  const Matrix grad = call.buffer(grad_heads_);
  kernels.zero(grad_attended);
  kernels.copy_heads({grad_mixed, 0, settings_.value_dim}, {grad_attended, 0, head_dim_}, settings_.heads,
                     settings_.value_dim);
  kernels.attention_backward(kernel_call(call), {grad_attended, grad.col_range(0, width_),
                                                 grad.col_range(width_, width_), grad.col_range(2 * width_, width_)});
  kernels.rope(grad.col_range(0, 2 * width_), call.angles, /*inverse=*/true, head_dim_);
  rearrange(call, grad, /*backward=*/true);

  const auto contract = [&](const Expander& own, BufferId grad_out, const Matrix& grad_latent) {
    call.linear(own.linear)
        .backward(call.buffer(own.normed), call.buffer(grad_out), call.buffer(own.grad_normed), call.grad_write);
    kernels.zero(call.buffer(own.grad_latent));
    call.norm(own.norm).backward(call.buffer(own.latent), call.buffer(own.grad_normed), call.buffer(own.grad_latent),
                                 call.grad_write);
    kernels.copy(call.buffer(own.grad_latent), grad_latent);
  };
  if (query_expander_) contract(*query_expander_, expanded_queries_, queries_of(call));
  contract(expander_, expanded_, latent_of(call));
  input_backward(call, first_, call.buffer(projected_), grad_in);
}

// From the linear modules' outputs to the kernels' `heads`, or back.
void LatentAttention::rearrange(const BlockCall& call, const Matrix& heads, bool backward) const {
  const auto move = [&](const ops::HeadParts& from, int64_t column, int64_t size) {
    const ops::HeadParts to{heads, column, head_dim_};
    call.kernels().copy_heads(backward ? to : from, backward ? from : to, settings_.heads, size);
  };
  const int64_t plain = settings_.plain_dim;
  const int64_t rotated = settings_.rotated_dim;
  // The RoPE kernel pairs each element of the first half with one of the second.
  const auto move_rotated = [&](const ops::HeadParts& from, int64_t column) {
    if (!settings_.rotates_neighbours) return move(from, column, rotated);
    move({from.matrix, from.first, from.pitch, 2}, column, rotated / 2);
    move({from.matrix, from.first + 1, from.pitch, 2}, column + rotated / 2, rotated / 2);
  };
  const Matrix queries = query_expander_ ? call.buffer(expanded_queries_) : queries_of(call);
  const Matrix projected = call.buffer(projected_);
  const Matrix expanded = call.buffer(expanded_);
  move_rotated({queries, plain, plain + rotated}, 0);
  move({queries, 0, plain + rotated}, rotated, plain);
  move_rotated({projected, projected.cols - rotated, 0}, width_);
  move({expanded, 0, plain + settings_.value_dim}, width_ + rotated, plain);
  move({expanded, plain, plain + settings_.value_dim}, 2 * width_, settings_.value_dim);
}

ops::Attention LatentAttention::kernel_call(const BlockCall& call) const {
  const Matrix cache = call.buffer(cache_);
  const Matrix seen = cache ? cache : call.buffer(heads_).col_range(width_, 2 * width_);
  return {
      .query = call.buffer(heads_).col_range(0, width_),
      .key = seen.col_range(0, width_),
      .value = seen.col_range(width_, width_),
      .out = call.buffer(attended_),
      .log_sum_exp = call.buffer(log_sum_exp_),
      .segments = call.segments,
      .head_dim = head_dim_,
      .scale = settings_.scale,
      .dropout = call.noise_keys ? call.shared->attention_dropout : 0,
      .draw = {call.noise_keys, own_site(call)},
  };
}

}  // namespace shardtune::model
