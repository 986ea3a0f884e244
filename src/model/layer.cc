#include "model/layer.h"

#include <algorithm>
#include <cmath>

namespace shardtune::model {
namespace {

using ops::DType;
using ops::Matrix;
using ops::Write;

int64_t query_key_value_width(const Config& config) { return config.query_width() + 2 * config.key_width(); }

int64_t most_ranks(const Architecture& model, int group) {
  int64_t ranks = 0;
  for (const LayerPlan& layer : model.layers) ranks = std::max(ranks, layer.linears[group].ranks);
  return ranks;
}

struct Heads {
  Heads(const Matrix& all, const Config& config)
      : query(all.col_range(0, config.query_width())),
        key(all.col_range(query.cols, config.key_width())),
        value(all.col_range(query.cols + key.cols, key.cols)),
        rotated(all.col_range(0, query.cols + key.cols)),
        cached(all.col_range(query.cols, 2 * key.cols)) {}

  Matrix query;
  Matrix key;
  Matrix value;
  Matrix rotated;
  Matrix cached;
};

}  // namespace

SavedActivations SavedActivations::allocate(ops::Arena& arena, const Architecture& model, int64_t tokens,
                                            DType compute) {
  const Config& config = model.config;
  SavedActivations saved{
      .query_key_value = arena.matrix(tokens, query_key_value_width(config), compute),
      .attended = arena.matrix(tokens, config.query_width(), compute),
      .log_sum_exp = arena.matrix(tokens, config.heads, DType::kF32),
      .middle = arena.matrix(tokens, config.hidden, DType::kF32),
      .gate_up = arena.matrix(tokens, 2 * config.intermediate, compute),
  };
  for (int group = 0; group < kLinearGroups; ++group) {
    saved.low_rank[group] = arena.matrix(tokens, most_ranks(model, group), compute);
  }
  return saved;
}

SavedActivations SavedActivations::rows(int64_t first, int64_t count) const {
  SavedActivations part = *this;
  for (Matrix* matrix : {&part.query_key_value, &part.attended, &part.log_sum_exp, &part.middle, &part.gate_up}) {
    *matrix = matrix->row_range(first, count);
  }
  for (Matrix& matrix : part.low_rank) matrix = matrix.row_range(first, count);
  return part;
}

Layer::Layer(const Architecture& model, ops::Kernels& kernels, ops::Arena& arena, int64_t tokens, DType compute,
             bool training)
    : config_(model.config),
      kernels_(kernels),
      ones_(arena.matrix(tokens, 1, compute)),
      normed_(arena.matrix(tokens, config_.hidden, compute)),
      activated_(arena.matrix(tokens, config_.intermediate, compute)) {
  const std::vector<float> ones(tokens, 1);
  if (arena.is_real()) kernels.copy(ops::host_matrix(std::span(ones)), ones_.flat());
  if (!training) return;
  if (compute != DType::kF32) grad_rounded_ = arena.matrix(tokens, config_.hidden, compute);
  grad_normed_ = arena.matrix(tokens, config_.hidden, DType::kF32);
  grad_narrow_ = arena.matrix(tokens, std::max(config_.intermediate, config_.query_width()), compute);
  grad_wide_ = arena.matrix(tokens, std::max(2 * config_.intermediate, query_key_value_width(config_)), compute);
  int64_t ranks = 0;
  for (int group = 0; group < kLinearGroups; ++group) ranks = std::max(ranks, most_ranks(model, group));
  grad_low_rank_ = arena.matrix(tokens, ranks, compute);
}

void Layer::forward(const LayerCall& call, const Matrix& out) const {
  const SavedActivations& saved = call.saved;
  const auto apply = [&](LinearGroup group, const Matrix& in, const Matrix& result, Write write) {
    linear(call, group).forward(in, saved.low_rank[group], result, write);
  };

  apply(kQueryKeyValue, normed(call, call.in, call.plan.attention_norm), saved.query_key_value, Write::kOverwrite);
  const Heads heads(saved.query_key_value, config_);
  kernels_.rope(heads.rotated, call.angles, /*inverse=*/false);
  if (call.cache) {
    for (const ops::Segment& segment : call.segments) {
      kernels_.copy(heads.cached.row_range(segment.first_query, segment.queries),
                    call.cache.row_range(segment.first_key + segment.keys - segment.queries, segment.queries));
    }
  }
  kernels_.attention(attention(call));
  kernels_.copy(call.in, saved.middle);
  apply(kAttentionOut, saved.attended, saved.middle, Write::kAdd);

  apply(kGateUp, normed(call, saved.middle, call.plan.mlp_norm), saved.gate_up, Write::kOverwrite);
  if (!out && call.plan.linears[kDown].ranks == 0) return;
  if (out) kernels_.copy(saved.middle, out);
  apply(kDown, activated(call), out, Write::kAdd);
}

void Layer::backward(const LayerCall& call, const Matrix& grad, Write grad_write, bool input_grad_wanted) const {
  const SavedActivations& saved = call.saved;
  const LayerPlan& plan = call.plan;
  const int64_t tokens = grad.rows;
  const Matrix grad_normed = grad_normed_.top(tokens);
  const auto is_trained = [&](LinearGroup group) { return plan.linears[group].trained; };

  const Matrix grad_activated = grad_narrow_.shaped(tokens, config_.intermediate);
  const Matrix grad_gate_up = grad_wide_.shaped(tokens, saved.gate_up.cols);
  linear_backward(call, kDown, is_trained(kDown) ? activated(call) : Matrix(), in_compute_type(grad), grad_activated,
                  grad_write);
  kernels_.swiglu_backward(saved.gate_up, grad_activated, grad_gate_up);
  linear_backward(call, kGateUp, is_trained(kGateUp) ? normed(call, saved.middle, plan.mlp_norm) : Matrix(),
                  grad_gate_up, grad_normed, grad_write);
  norm_backward(kernels_, saved.middle, call.view.parameters[plan.mlp_norm], config_.norm_eps, grad_normed, grad,
                grad_write);

  const Matrix grad_attended = grad_narrow_.shaped(tokens, config_.query_width());
  const Matrix grad_query_key_value = grad_wide_.shaped(tokens, saved.query_key_value.cols);
  const Heads grad_heads(grad_query_key_value, config_);
  linear_backward(call, kAttentionOut, saved.attended, in_compute_type(grad), grad_attended, grad_write);
  kernels_.attention_backward(attention(call), {grad_attended, grad_heads.query, grad_heads.key, grad_heads.value});
  kernels_.rope(grad_heads.rotated, call.angles, /*inverse=*/true);
  linear_backward(call, kQueryKeyValue,
                  is_trained(kQueryKeyValue) ? normed(call, call.in, plan.attention_norm) : Matrix(),
                  grad_query_key_value, input_grad_wanted ? grad_normed : Matrix(), grad_write);
  if (!input_grad_wanted) return;
  norm_backward(kernels_, call.in, call.view.parameters[plan.attention_norm], config_.norm_eps, grad_normed, grad,
                grad_write);
}

Linear Layer::linear(const LayerCall& call, LinearGroup group) const {
  return {kernels_, call.plan.linears[group], call.view, ones_.top(call.in.rows)};
}

void Layer::linear_backward(const LayerCall& call, LinearGroup group, const Matrix& in, const Matrix& grad_out,
                            const Matrix& grad_in, Write grad_write) const {
  const Matrix& low_rank = call.saved.low_rank[group];
  linear(call, group)
      .backward(in, low_rank, grad_out, grad_low_rank_.shaped(low_rank.rows, low_rank.cols), grad_in, grad_write);
}

ops::Attention Layer::attention(const LayerCall& call) const {
  const Heads heads(call.saved.query_key_value, config_);
  const int64_t width = config_.key_width();
  return {
      .query = heads.query,
      .key = call.cache ? call.cache.col_range(0, width) : heads.key,
      .value = call.cache ? call.cache.col_range(width, width) : heads.value,
      .out = call.saved.attended,
      .log_sum_exp = call.saved.log_sum_exp,
      .segments = call.segments,
      .head_dim = config_.head_dim,
      .scale = 1 / std::sqrt(static_cast<float>(config_.head_dim)),
  };
}

Matrix Layer::normed(const LayerCall& call, const Matrix& stream, Slot norm) const {
  const Matrix result = normed_.top(stream.rows);
  kernels_.rms_norm(stream, call.view.parameters[norm].weight, config_.norm_eps, result);
  return result;
}

Matrix Layer::activated(const LayerCall& call) const {
  const Matrix result = activated_.top(call.in.rows);
  kernels_.swiglu(call.saved.gate_up, result);
  return result;
}

Matrix Layer::in_compute_type(const Matrix& grad) const {
  if (!grad_rounded_) return grad;
  kernels_.copy(grad, grad_rounded_.top(grad.rows));
  return grad_rounded_.top(grad.rows);
}

void norm_backward(ops::Kernels& kernels, const Matrix& in, const unit::ParameterView& norm, float eps,
                   const Matrix& grad_out, const Matrix& grad_in, Write grad_write) {
  if (norm.grad && grad_write == Write::kOverwrite) kernels.zero(norm.grad);
  kernels.rms_norm_backward(in, norm.weight, eps, grad_out, grad_in, norm.grad);
}

}  // namespace shardtune::model
