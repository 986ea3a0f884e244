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

int64_t output_rows(const LayerCall& call) { return call.wanted.rows ? call.wanted.rows.rows : call.in.rows; }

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
             bool training, bool int8)
    : config_(model.config),
      kernels_(kernels),
      int8_(int8),
      ones_(arena.matrix(tokens, 1, compute)),
      normed_(arena.matrix(tokens, config_.hidden, compute)),
      narrow_(arena.matrix(tokens, std::max(config_.intermediate, config_.query_width()), compute)) {
  const std::vector<float> ones(tokens, 1);
  if (arena.is_real()) kernels.copy(ops::host_matrix(std::span(ones)), ones_.flat());
  if (!training) return;
  if (compute != DType::kF32) grad_rounded_ = arena.matrix(tokens, config_.hidden, compute);
  grad_normed_ = arena.matrix(tokens, config_.hidden, DType::kF32);
  grad_narrow_ = arena.matrix(tokens, narrow_.cols, compute);
  grad_wide_ = arena.matrix(tokens, std::max(2 * config_.intermediate, query_key_value_width(config_)), compute);
  int64_t ranks = 0;
  for (int group = 0; group < kLinearGroups; ++group) ranks = std::max(ranks, most_ranks(model, group));
  grad_low_rank_ = arena.matrix(tokens, ranks, compute);
}

void Layer::forward(const LayerCall& call, const Matrix& out) const {
  const SavedActivations saved = call.saved.rows(0, output_rows(call));
  const auto apply = [&](LinearGroup group, const Matrix& in, const Matrix& result, Write write) {
    linear(call, group, in.rows).forward(in, saved.low_rank[group], result, write);
  };

  attend(call);
  if (call.wanted.rows) {
    kernels_.gather_rows(call.in, call.wanted.first, call.wanted.rows, saved.middle);
  } else {
    kernels_.copy(call.in, saved.middle);
  }
  apply(kAttentionOut, attended(call), saved.middle, Write::kAdd);

  apply(kGateUp, normed(call, saved.middle, call.plan.mlp_norm), saved.gate_up, Write::kOverwrite);
  if (!out && call.plan.linears[kDown].ranks == 0) return;
  if (out) kernels_.copy(saved.middle, out);
  apply(kDown, activated(call), out, Write::kAdd);
}

void Layer::attend(const LayerCall& call) const {
  const SavedActivations& saved = call.saved;
  linear(call, kQueryKeyValue, call.in.rows)
      .forward(normed(call, call.in, call.plan.attention_norm), saved.low_rank[kQueryKeyValue], saved.query_key_value,
               Write::kOverwrite);
  const Heads heads(saved.query_key_value, config_);
  kernels_.rope(heads.rotated, call.angles, /*inverse=*/false);
  if (call.cache) {
    for (const ops::Segment& segment : call.segments) {
      kernels_.copy(heads.cached.row_range(segment.first_query, segment.queries),
                    call.cache.row_range(segment.first_key + segment.keys - segment.queries, segment.queries));
    }
  }
  kernels_.attention(attention(call));
}

void Layer::backward(const LayerCall& call, const Matrix& grad, Write grad_write, bool input_grad_wanted,
                     const Matrix& grad_wanted) const {
  const LayerPlan& plan = call.plan;
  const Matrix& grad_out = call.wanted.rows ? grad_wanted : grad;
  mlp_backward(call, grad_out, grad_write);
  const Matrix grad_attended = attention_out_backward(call, grad_out, grad_write);
  if (call.wanted.rows) spread(call.wanted, grad_wanted, grad);

  const Matrix grad_query_key_value = grad_wide_.shaped(grad.rows, call.saved.query_key_value.cols);
  const Heads grad_heads(grad_query_key_value, config_);
  kernels_.attention_backward(attention(call), {grad_attended, grad_heads.query, grad_heads.key, grad_heads.value});
  kernels_.rope(grad_heads.rotated, call.angles, /*inverse=*/true);
  const Matrix grad_normed = input_grad_wanted ? grad_normed_.top(grad.rows) : Matrix();
  linear_backward(call, kQueryKeyValue,
                  plan.linears[kQueryKeyValue].trained ? normed(call, call.in, plan.attention_norm) : Matrix(),
                  grad_query_key_value, grad_normed, grad_write);
  if (!input_grad_wanted) return;
  norm_backward(kernels_, call.in, call.view.parameters[plan.attention_norm], config_.norm_eps, grad_normed, grad,
                grad_write);
}

void Layer::mlp_backward(const LayerCall& call, const Matrix& grad, Write grad_write) const {
  const SavedActivations saved = call.saved.rows(0, grad.rows);
  const LayerPlan& plan = call.plan;
  const Matrix grad_activated = grad_narrow_.shaped(grad.rows, config_.intermediate);
  const Matrix grad_gate_up = grad_wide_.shaped(grad.rows, saved.gate_up.cols);
  const Matrix grad_normed = grad_normed_.top(grad.rows);
  linear_backward(call, kDown, plan.linears[kDown].trained ? activated(call) : Matrix(), in_compute_type(grad),
                  grad_activated, grad_write);
  kernels_.swiglu_backward(saved.gate_up, grad_activated, grad_gate_up);
  linear_backward(call, kGateUp, plan.linears[kGateUp].trained ? normed(call, saved.middle, plan.mlp_norm) : Matrix(),
                  grad_gate_up, grad_normed, grad_write);
  norm_backward(kernels_, saved.middle, call.view.parameters[plan.mlp_norm], config_.norm_eps, grad_normed, grad,
                grad_write);
}

// Returns the gradient of all the rows that attention wrote.
Matrix Layer::attention_out_backward(const LayerCall& call, const Matrix& grad, Write grad_write) const {
  const Matrix all = grad_narrow_.shaped(call.in.rows, config_.query_width());
  const Matrix wanted = call.wanted.rows ? grad_wide_.shaped(grad.rows, all.cols) : all;
  linear_backward(call, kAttentionOut, call.plan.linears[kAttentionOut].trained ? attended(call) : Matrix(),
                  in_compute_type(grad), wanted, grad_write);
  if (call.wanted.rows) spread(call.wanted, wanted, all);
  return all;
}

void Layer::spread(const WantedRows& wanted, const Matrix& some, const Matrix& all) const {
  kernels_.zero(all);
  kernels_.scatter_add_rows(some, wanted.rows, wanted.first, all);
}

Linear Layer::linear(const LayerCall& call, LinearGroup group, int64_t rows) const {
  return {kernels_, call.plan.linears[group], call.view, ones_.top(rows), int8_, additions_};
}

void Layer::linear_backward(const LayerCall& call, LinearGroup group, const Matrix& in, const Matrix& grad_out,
                            const Matrix& grad_in, Write grad_write) const {
  const Matrix low_rank = call.saved.low_rank[group].top(grad_out.rows);
  linear(call, group, grad_out.rows)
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

Matrix Layer::attended(const LayerCall& call) const {
  if (!call.wanted.rows) return call.saved.attended;
  const Matrix result = narrow_.shaped(output_rows(call), config_.query_width());
  kernels_.gather_rows(call.saved.attended, call.wanted.first, call.wanted.rows, result);
  return result;
}

Matrix Layer::activated(const LayerCall& call) const {
  const Matrix result = narrow_.shaped(output_rows(call), config_.intermediate);
  kernels_.swiglu(call.saved.gate_up.top(result.rows), result);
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
