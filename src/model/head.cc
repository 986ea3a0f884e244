#include "model/head.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "base/quantity.h"

namespace shardtune::model {
namespace {

using ops::DType;
using ops::Matrix;
using ops::transposed;
using ops::Write;

// 4 MiB of logits stay in the last-level cache, and the products are still large enough to run at full speed.
constexpr int64_t kTileTokens = 1024;
constexpr int64_t kTileIds = 1024;

}  // namespace

struct TiledHead::Tile {
  Matrix tokens_of(const Matrix& per_token) const { return per_token.row_range(first_token, tokens); }
  Matrix ids_of(const Matrix& block) const { return block.row_range(first_row, ids); }

  int64_t first_token;
  int64_t tokens;
  int64_t first_id;
  int64_t first_row;  // In its block.
  int64_t ids;
  int64_t column;  // Counts tiles along the whole vocabulary.
};

template <typename Body>
void TiledHead::for_each_tile(const VocabularyBlock& block, const Body& body) const {
  const int64_t block_rows = blocks_.front().ids;
  int64_t column = block.first_id / block_rows * ceil_div(block_rows, kTileIds);
  // Tiles of equal height, so that none is too thin to multiply well.
  const int64_t height = ceil_div(hidden_.rows, std::max<int64_t>(ceil_div(hidden_.rows, kTileTokens), 1));
  for (int64_t row = 0; row < block.ids; row += kTileIds, ++column) {
    for (int64_t token = 0; token < hidden_.rows; token += height) {
      body(Tile{token, std::min(height, hidden_.rows - token), block.first_id + row, row,
                std::min(kTileIds, block.ids - row), column});
    }
  }
}

template <typename Scale>
Matrix TiledHead::row_scales(int64_t first, int64_t count, const Scale& scale_of_token) {
  for (int64_t i = 0; i < count; ++i) host_scales_[i] = scale_of_token(first + i);
  kernels_.copy(ops::host_matrix(std::span(host_scales_).first(count)), scales_.top(count).flat());
  return scales_.top(count);
}

TiledHead::TiledHead(const Architecture& model, ops::Kernels& kernels, ops::Arena& arena, int64_t tokens,
                     int64_t trained_tokens, DType compute, int64_t kept_ids, bool int8)
    : kernels_(kernels),
      int8_(int8),
      blocks_(model.head),
      targets_(arena.matrix(tokens, 1, DType::kI32)),
      state_(arena.matrix(tokens, ops::kSoftmaxStateSize, DType::kF32)),
      logits_(arena.matrix(std::min(tokens, kTileTokens), kTileIds, DType::kF32)),
      host_state_(state_.size()),
      host_scales_(tokens),
      log_probs_(tokens),
      weight_over_sum_(tokens) {
  if (trained_tokens == 0) return;
  const int64_t width = model.config.hidden;
  const int64_t tile_tokens = std::min(trained_tokens, kTileTokens);
  exponentials_ = arena.matrix(tile_tokens, kTileIds, compute);
  running_ = arena.matrix(trained_tokens, width, DType::kF32);
  target_rows_ = arena.matrix(trained_tokens, width, DType::kF32);
  scales_ = arena.matrix(trained_tokens, 1, DType::kF32);
  if (!model.trains_base) return;

  spare_state_ = arena.matrix(tile_tokens, ops::kSoftmaxStateSize, DType::kF32);
  scaled_hidden_ = arena.matrix(tile_tokens, width, compute);
  arena.use_for(ops::Purpose::kActivations);
  for (const VocabularyBlock& block : blocks_) {
    if (block.first_id + block.ids > kept_ids) break;
    kept_ids_ = block.first_id + block.ids;
    for (int64_t row = 0; row < block.ids; row += kTileIds) {
      kept_.push_back(arena.matrix(trained_tokens, std::min(kTileIds, block.ids - row), compute));
    }
  }
  kept_max_ = arena.matrix(trained_tokens, std::ssize(kept_), DType::kF32);
  host_kept_max_.resize(kept_max_.size());
}

void TiledHead::begin(const Matrix& hidden, std::span<const int32_t> targets, bool for_backward) {
  hidden_ = hidden;
  for_backward_ = for_backward;
  const std::span state = std::span(host_state_).first(hidden.rows * ops::kSoftmaxStateSize);
  std::ranges::fill(state, 0.0F);
  for (int64_t token = 0; token < hidden.rows; ++token) {
    state[token * ops::kSoftmaxStateSize + ops::kMaxLogit] = -std::numeric_limits<float>::infinity();
  }
  kernels_.copy(ops::host_matrix(state), state_.top(hidden.rows).flat());
  kernels_.copy(ops::host_matrix(targets), targets_.top(hidden.rows).flat());
  if (for_backward) kernels_.zero(running_.top(hidden.rows));
}

void TiledHead::add_block(const VocabularyBlock& block, const Matrix& weight) {
  for_each_tile(block, [&](const Tile& tile) {
    const Matrix running = for_backward_ ? tile.tokens_of(running_) : Matrix();
    compute_exponentials(tile, weight, tile.tokens_of(state_), running);
    if (!for_backward_) return;
    kernels_.multiply_by_weight({exponentials(tile), tile.ids_of(weight), running, Write::kAdd, int8_});
    if (!needs_weight_again(block)) {
      kernels_.copy(tile.tokens_of(state_).col_range(ops::kMaxLogit, 1),
                    tile.tokens_of(kept_max_).col_range(tile.column, 1));
    }
  });
  if (for_backward_ && hidden_.rows > 0) {
    kernels_.gather_rows(weight, block.first_id, targets_.top(hidden_.rows), target_rows_.top(hidden_.rows));
  }
}

std::span<const float> TiledHead::finish() {
  const Matrix state = state_.top(hidden_.rows).flat();
  kernels_.copy(state, ops::host_matrix(std::span(host_state_).first(state.cols)));
  for (int64_t token = 0; token < hidden_.rows; ++token) {
    const double target = double{state_of(token, ops::kTargetLogit)} - state_of(token, ops::kMaxLogit);
    const double sum = state_of(token, ops::kOthersSum) + std::exp(target);
    log_probs_[token] = static_cast<float>(target - std::log(sum));
    weight_over_sum_[token] = static_cast<float>(1 / sum);
  }
  return std::span(log_probs_).first(hidden_.rows);
}

Matrix TiledHead::backward(std::span<const float> token_weights) {
  const int64_t tokens = hidden_.rows;
  for (int64_t token = 0; token < tokens; ++token) weight_over_sum_[token] *= token_weights[token];
  const Matrix grad = running_.top(tokens);
  kernels_.scale_rows(grad, row_scales(0, tokens, [&](int64_t token) { return weight_over_sum_[token]; }), grad);
  const Matrix target_scales =
      row_scales(0, tokens, [&](int64_t token) { return -weight_over_sum_[token] * state_of(token, ops::kOthersSum); });
  kernels_.scale_rows(target_rows_.top(tokens), target_scales, grad, Write::kAdd);

  if (scaled_hidden_) {
    kernels_.scale_rows(hidden_, target_scales, target_rows_.top(tokens));
    const Matrix kept_max = kept_max_.top(tokens).flat();
    kernels_.copy(kept_max, ops::host_matrix(std::span(host_kept_max_).first(kept_max.cols)));
  }
  return grad;
}

void TiledHead::weight_gradient(const VocabularyBlock& block, const unit::ParameterView& view, Write write) {
  if (hidden_.rows == 0) {
    if (write == Write::kOverwrite) kernels_.zero(view.grad);
    return;
  }
  const bool kept = !needs_weight_again(block);
  for_each_tile(block, [&](const Tile& tile) {
    if (!kept) {
      // The max is final by now, and the sums in this copy go unused.
      kernels_.copy(tile.tokens_of(state_), spare_state_.top(tile.tokens));
      compute_exponentials(tile, view.weight, spare_state_.top(tile.tokens), {});
    }
    const Matrix scales = row_scales(tile.first_token, tile.tokens, [&](int64_t token) {
      if (!kept) return weight_over_sum_[token];
      const float max_then = host_kept_max_[token * kept_max_.cols + tile.column];
      return weight_over_sum_[token] * std::exp(max_then - state_of(token, ops::kMaxLogit));
    });
    const Matrix scaled = scaled_hidden_.top(tile.tokens);
    kernels_.scale_rows(tile.tokens_of(hidden_), scales, scaled);
    kernels_.matmul(transposed(exponentials(tile)), scaled, tile.ids_of(view.grad),
                    tile.first_token == 0 ? write : Write::kAdd);
  });
  kernels_.scatter_add_rows(target_rows_.top(hidden_.rows), targets_.top(hidden_.rows), block.first_id, view.grad);
}

Matrix TiledHead::exponentials(const Tile& tile) const {
  if (tile.column < std::ssize(kept_)) return tile.tokens_of(kept_[tile.column]);
  return exponentials_.shaped(tile.tokens, tile.ids);
}

void TiledHead::compute_exponentials(const Tile& tile, const Matrix& weight, const Matrix& state,
                                     const Matrix& running) {
  const Matrix logits = logits_.shaped(tile.tokens, tile.ids);
  kernels_.multiply_by_weight(
      {tile.tokens_of(hidden_), transposed(tile.ids_of(weight)), logits, Write::kOverwrite, int8_});
  kernels_.softmax_tile(logits, tile.first_id, tile.tokens_of(targets_), state,
                        for_backward_ ? exponentials(tile) : Matrix(), running);
}

float TiledHead::state_of(int64_t token, ops::SoftmaxState part) const {
  return host_state_[token * ops::kSoftmaxStateSize + part];
}

}  // namespace shardtune::model
