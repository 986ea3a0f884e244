#include "model/blocks/attention.h"

#include "base/quantity.h"
#include "ops/gpu/attention_limits.h"
#include "ops/trees.h"

namespace shardtune::model {

using ops::Matrix;
using ops::Write;
using Projected = AttentionSettings::Projected;

// The parts of a matrix [tokens, queries | keys | values | gates] that it has.
struct Attention::Columns {
  Columns(const Matrix& whole, const AttentionSettings& settings)
      : all(whole), query(all.col_range(0, settings.query_width())) {
    const int64_t keys = settings.key_width();
    if (all.cols == query.cols) return;
    cached = all.col_range(query.cols, 2 * keys);
    key = cached.col_range(0, keys);
    value = cached.col_range(keys, keys);
    if (all.cols > query.cols + cached.cols) gate = all.col_range(query.cols + cached.cols, query.cols);
  }

  Matrix all;
  Matrix query;
  Matrix cached;
  Matrix key;
  Matrix value;
  Matrix gate;
};

namespace {

constexpr int64_t kFloatBytes = bytes_of(ops::DType::kF32);
constexpr int64_t kHalfBytes = bytes_of(ops::DType::kBF16);

// The three gradients, the keys' and values' for each query head, and the queries' in fp32 with padded heads.
int64_t flash_bytes(const AttentionShape& shape, int64_t tokens, int64_t key_rows) {
  const int64_t key_copies = 2 * shape.key_heads + (shape.key_heads < shape.heads ? 2 * shape.heads : 0);
  const int64_t padded_rows = tokens + std::min(ops::gpu::kFlashSpareRows, 128 * tokens);
  return kHalfBytes * (tokens * shape.heads + key_rows * key_copies) * shape.head_dim +
         kFloatBytes * padded_rows * shape.heads * (round_up(shape.head_dim, 32) + 1);
}

// A tile's scores and their gradient, in fp32 and rounded; three matrices by key head; the keys' and values' sums.
int64_t tiled_bytes(const AttentionShape& shape, int64_t tokens, int64_t key_rows) {
  const int64_t scores = std::min(ops::gpu::kMostTileScores, shape.heads * ops::gpu::kMostTileQueries * key_rows);
  return 2 * (kFloatBytes + kHalfBytes) * scores +
         kFloatBytes * (3 * tokens * shape.heads + 2 * key_rows * shape.key_heads) * shape.head_dim;
}

// What either form takes more for the unfolded keys, and then those, the values and their gradients in fp32. In bf16
// that leaves room for the gradients' sums.
int64_t unfolding_bytes(const AttentionShape& shape, int64_t tokens) {
  const int64_t rows = ops::most_unfolded_keys(tokens);
  return std::max(flash_bytes(shape, tokens, rows) - flash_bytes(shape, tokens, tokens),
                  tiled_bytes(shape, tokens, rows) - tiled_bytes(shape, tokens, tokens)) +
         kFloatBytes * 4 * rows * shape.key_heads * shape.head_dim;
}

}  // namespace

Cost attention_cost(const AttentionShape& shape, int64_t tokens) {
  const int64_t queries = tokens * shape.heads * shape.head_dim;
  const int64_t tiled = tiled_bytes(shape, tokens, tokens);
  const bool suits_flash = !shape.is_capped && ops::gpu::flash_takes_heads_of(shape.head_dim);

  // The keys' and values' gradients for each query head; one head's operands, packed; twelve blocks of 128 queries'
  // scores, since dropout draws in int64.
  return {.cpu_scratch = 2 * queries * kFloatBytes,
          .cpu_scratch_per_thread = 3 * shape.head_dim * tokens * kFloatBytes,
          .cpu_scratch_with_dropout = int64_t{12} * 128 * shape.heads * tokens * kFloatBytes,
          .gpu_scratch = suits_flash ? flash_bytes(shape, tokens, tokens) : tiled,
          .gpu_scratch_without_flash = tiled,
          .gpu_scratch_for_branches = unfolding_bytes(shape, tokens)};
}

Attention::Attention(const AttentionSettings& settings)
    : Mixer(settings.out.outputs(), settings.residual),
      settings_(settings),
      query_key_value_(declare_linear(settings.query_key_value)) {
  using enum Buffer::Use;
  declare_output(settings.out);
  const int64_t queries = settings.query_width();
  const int64_t keys_and_values = 2 * settings.key_width();
  query_norm_ = declare_head_norm(settings.query_norm, queries);
  key_norm_ = declare_head_norm(settings.key_norm, settings.key_width());
  value_norm_ = declare_head_norm(settings.value_norm, settings.key_width());
  sinks_ = declare_weight(settings.sinks);
  shared_ = declare_side(settings.shared);

  const bool is_gated = has(Projected::kGatesLast) || has(Projected::kGatesByHead);
  const int64_t width = queries + keys_and_values + (is_gated ? queries : 0);
  heads_ = reserve(kSaved, has(Projected::kOnlyQueries) ? queries : width);
  attended_ = reserve(kSaved, queries);
  log_sum_exp_ = reserve(kSaved, settings.heads, Buffer::Type::kFp32);
  if (has(Projected::kGatesByHead)) by_head_ = reserve(kScratch, width);
  if (is_gated) gated_ = reserve(kScratch, queries);
  if (!shared_) cache_ = reserve(kDecodingState, keys_and_values);
  if (query_norm_.norm || key_norm_.norm || value_norm_.norm) {
    after_norm_ = reserve(kScratch, queries, Buffer::Type::kFp32);
    grad_before_norm_ = reserve(kBackwardScratch, queries, Buffer::Type::kFp32);
  }
  grad_heads_ = reserve(kBackwardScratch, width);
}

Attention::HeadNorm Attention::declare_head_norm(const std::optional<NormModule>& norm, int64_t width) {
  if (!norm) return {};
  return {declare_norm(norm), reserve(Buffer::Use::kSaved, width, Buffer::Type::kFp32)};
}

Cost Attention::cost(int64_t tokens) const {
  Cost own =
      attention_cost({settings_.heads, settings_.key_heads, settings_.head_dim, settings_.score_cap != 0}, tokens);
  if (sinks_) own.autograd = 2 * settings_.query_width() * tokens * bytes_of(ops::DType::kF32);
  return own;
}

void Attention::mix(const BlockCall& call) const {
  ops::Kernels& kernels = call.kernels();
  const Columns heads(call.buffer(heads_), settings_);
  project(call, heads);
  norm_heads(call, query_norm_, heads.query);
  norm_heads(call, key_norm_, heads.key);
  norm_heads(call, value_norm_, heads.value);
  rotate(call, heads, /*inverse=*/false);
  if (heads.cached && cache_of(call)) kernels.append_to_cache(heads.cached, call.segments, cache_of(call));
  if (heads.cached && shared_ && !call.is_recomputation) kernels.copy(heads.cached, call.side(shared_));
  kernels.attention(kernel_call(call));
  if (sinks_) kernels.attention_sinks(kernel_call(call), call.weight(sinks_).weight);
}

Matrix Attention::mixed(const BlockCall& call) const {
  if (!gated_) return call.buffer(attended_);
  const Columns heads(call.buffer(heads_), settings_);
  call.kernels().gate({heads.gate, call.buffer(attended_)}, call.buffer(gated_), ops::Gate::kSigmoid);
  return call.buffer(gated_);
}

void Attention::mix_backward(const BlockCall& call, const Matrix& grad_mixed, const Matrix& grad_in) const {
  ops::Kernels& kernels = call.kernels();
  const Columns heads(call.buffer(heads_), settings_);
  const Columns grad(call.buffer(grad_heads_), settings_);
  if (gated_)
    kernels.gate_backward({heads.gate, call.buffer(attended_)}, grad_mixed, {grad.gate, grad_mixed},
                          ops::Gate::kSigmoid);
  if (const Matrix grad_sinks = call.gradient_to_add_to(call.weight(sinks_)))
    kernels.attention_sinks_backward(kernel_call(call), call.weight(sinks_).weight, grad_mixed, grad_sinks);
  kernels.attention_backward(kernel_call(call), {grad_mixed, grad.query, grad.key, grad.value});
  if (has(Projected::kOnlyQueries)) {
    kernels.copy(grad.cached, call.side_gradient(shared_), Write::kAdd);
  } else if (shared_) {
    kernels.copy(call.side_gradient(shared_), grad.cached, Write::kAdd);
  }
  rotate(call, grad, /*inverse=*/true);
  norm_heads_backward(call, query_norm_, grad.query);
  norm_heads_backward(call, key_norm_, grad.key);
  norm_heads_backward(call, value_norm_, grad.value);
  input_backward(call, query_key_value_, projected_gradient(call, grad), grad_in);
}

void Attention::project(const BlockCall& call, const Columns& heads) const {
  const Linear linear = call.linear(query_key_value_);
  const Matrix projected = by_head_ ? call.buffer(by_head_) : heads.all.col_range(0, linear.plan.outputs);
  project_input(call, query_key_value_, projected);
  if (by_head_) regroup(call, projected, heads, /*backward=*/false);
  if (has(Projected::kKeysAreValues)) call.kernels().copy(heads.key, heads.value);
}

Matrix Attention::projected_gradient(const BlockCall& call, const Columns& grad) const {
  if (has(Projected::kKeysAreValues)) call.kernels().copy(grad.value, grad.key, Write::kAdd);
  if (!by_head_) return grad.all.col_range(0, outputs_of(settings_.query_key_value));
  regroup(call, call.buffer(by_head_), grad, /*backward=*/true);
  return call.buffer(by_head_);
}

// From the projections with gates by head to `apart`, or back.
void Attention::regroup(const BlockCall& call, const Matrix& by_head, const Columns& apart, bool backward) const {
  const auto move = [&](const ops::HeadParts& from, const Matrix& to, int64_t heads) {
    const ops::HeadParts side_by_side{to, 0, to.cols / heads};
    call.kernels().copy_heads(backward ? side_by_side : from, backward ? from : side_by_side, heads, to.cols / heads);
  };
  const int64_t size = settings_.head_dim;
  move({by_head, 0, 2 * size}, apart.query, settings_.heads);
  move({by_head, size, 2 * size}, apart.gate, settings_.heads);
  move({by_head, 2 * apart.query.cols, apart.cached.cols}, apart.cached, 1);
}

void Attention::rotate(const BlockCall& call, const Columns& heads, bool inverse) const {
  if (!settings_.rope) return;
  const int64_t width = heads.query.cols + (has(Projected::kOnlyQueries) ? 0 : heads.key.cols);
  call.kernels().rope(heads.all.col_range(0, width), call.angles, inverse, settings_.head_dim);
  if (call.query_scales) call.kernels().scale_rows(heads.query, call.query_scales, heads.query);
}

void Attention::norm_heads(const BlockCall& call, const HeadNorm& own, const Matrix& heads) const {
  if (own.norm) call.norm(own.norm).forward_by_head(heads, call.buffer(own.before), call.buffer(after_norm_));
}

void Attention::norm_heads_backward(const BlockCall& call, const HeadNorm& own, const Matrix& grad) const {
  if (!own.norm) return;
  call.norm(own.norm).backward_by_head(grad, call.buffer(own.before), call.buffer(after_norm_),
                                       call.buffer(grad_before_norm_), call.grad_write);
}

Matrix Attention::cache_of(const BlockCall& call) const {
  return shared_ ? call.side_cache(shared_) : call.buffer(cache_);
}

ops::Attention Attention::kernel_call(const BlockCall& call) const {
  const Columns heads(call.buffer(heads_), settings_);
  const Matrix cache = cache_of(call);
  const Matrix seen = cache ? cache : heads.cached ? heads.cached : call.side(shared_);
  const int64_t keys = settings_.key_width();
  return {
      .query = heads.query,
      .key = seen.col_range(0, keys),
      .value = seen.col_range(keys, keys),
      .out = call.buffer(attended_),
      .log_sum_exp = call.buffer(log_sum_exp_),
      .segments = call.segments,
      .head_dim = settings_.head_dim,
      .scale = settings_.scale,
      .window = settings_.window,
      .score_cap = settings_.score_cap,
      .dropout = call.noise_keys ? call.shared->attention_dropout : 0,
      .draw = {call.noise_keys, own_site(call)},
  };
}

}  // namespace shardtune::model
