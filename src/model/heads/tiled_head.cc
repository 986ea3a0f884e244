#include "model/heads/tiled_head.h"

#include <algorithm>
#include <limits>

#include "base/quantity.h"

namespace shardtune::model {
namespace {

using ops::DType;
using ops::Matrix;
using ops::transposed;
using ops::Write;

}  // namespace

struct TiledHead::Tile {
  Matrix tokens_of(const Matrix& per_token) const { return per_token.row_range(first_token, tokens); }
  Matrix ids_of(const Matrix& block) const { return block.row_range(first_row, ids); }

  int64_t first_token;
  int64_t tokens;
  int64_t first_id;
  int64_t first_row;  // In its block.
  int64_t ids;
  int64_t column;  // Counts tiles along the whole vocabulary. Only for those that are kept.
};

template <typename Body>
void TiledHead::for_each_tile(const VocabularyBlock& block, const Body& body) const {
  int64_t column = block.first_id / block_rows_ * ceil_div(block_rows_, options_.tile.ids);
  // Tiles of equal height, so that none is too thin to multiply well.
  const int64_t height = ceil_div(hidden_.rows, std::max<int64_t>(ceil_div(hidden_.rows, options_.tile.tokens), 1));
  for (int64_t row = 0; row < block.ids; row += options_.tile.ids, ++column) {
    for (int64_t token = 0; token < hidden_.rows; token += height) {
      body(Tile{token, std::min(height, hidden_.rows - token), block.first_id + row, row,
                std::min(options_.tile.ids, block.ids - row), column});
    }
  }
}

TiledHead::TiledHead(const Architecture& model, ops::Kernels& kernels, ops::Arena& arena, const HeadOptions& options)
    : kernels_(kernels),
      options_(options),
      targets_(arena.matrix(options.tokens, 1, DType::kI32)),
      state_(arena.matrix(options.tokens, ops::kSoftmaxStateSize, DType::kF32)),
      log_probs_(arena.matrix(options.tokens, 1, DType::kF32)),
      empty_state_(arena.is_real() ? state_.size() : 0) {
  for (size_t i = ops::kMaxLogit; i < empty_state_.size(); i += ops::kSoftmaxStateSize) {
    empty_state_[i] = -std::numeric_limits<float>::infinity();
  }
  for (const VocabularyBlock& block : model.head) block_rows_ = std::max(block_rows_, block.ids);
  options_.tile.ids = std::min(options.tile.ids, block_rows_);
  logits_ = arena.matrix(std::min(options.tokens, options.tile.tokens), options_.tile.ids, DType::kF32);
  const int64_t trained_tokens = options.trained_tokens;
  const DType compute = options.compute;
  if (trained_tokens == 0) return;
  const int64_t width = model.config.hidden;
  const int64_t tile_tokens = std::min(trained_tokens, options_.tile.tokens);
  exponentials_ = arena.matrix(tile_tokens, options_.tile.ids, compute);
  running_ = arena.matrix(trained_tokens, width, DType::kF32);
  target_rows_ = arena.matrix(trained_tokens, width, DType::kF32);
  for (Matrix* column : {&token_weights_, &scales_, &target_scales_})
    *column = arena.matrix(trained_tokens, 1, DType::kF32);
  if (!options.trained) return;

  spare_state_ = arena.matrix(tile_tokens, ops::kSoftmaxStateSize, DType::kF32);
  scaled_hidden_ = arena.matrix(tile_tokens, width, compute);
  arena.use_for(ops::Purpose::kActivations);
  for (const VocabularyBlock& block : model.head) {
    if (block.first_id + block.ids > options.kept_ids) break;
    kept_ids_ = block.first_id + block.ids;
    for (int64_t row = 0; row < block.ids; row += options_.tile.ids) {
      kept_.push_back(
          arena.saved_matrix(block.unit, trained_tokens, std::min(options_.tile.ids, block.ids - row), compute));
    }
  }
  kept_max_ = arena.matrix(trained_tokens, std::ssize(kept_), DType::kF32);
}

void TiledHead::begin(const Matrix& hidden, std::span<const int32_t> targets, bool for_backward) {
  hidden_ = hidden;
  for_backward_ = for_backward;
  const std::span state = std::span(empty_state_).first(hidden.rows * ops::kSoftmaxStateSize);
  kernels_.copy(ops::host_matrix(state), state_.top(hidden.rows).flat());
  kernels_.copy(ops::host_matrix(targets), targets_.top(hidden.rows).flat());
  if (for_backward) kernels_.zero(running_.top(hidden.rows));
}

void TiledHead::add_block(const VocabularyBlock& block, const Matrix& weight) {
  for_each_tile(block, [&](const Tile& tile) {
    const Matrix running = for_backward_ ? tile.tokens_of(running_) : Matrix();
    compute_exponentials(tile, weight, tile.tokens_of(state_), running);
    if (!for_backward_) return;
    kernels_.multiply_by_weight({exponentials(tile), tile.ids_of(weight), running, Write::kAdd, options_.int8});
    if (!needs_weight_again(block)) {
      kernels_.copy(tile.tokens_of(state_).col_range(ops::kMaxLogit, 1),
                    tile.tokens_of(kept_max_).col_range(tile.column, 1));
    }
  });
  if (for_backward_ && hidden_.rows > 0) {
    kernels_.gather_rows(weight, block.first_id, targets_.top(hidden_.rows), target_rows_.top(hidden_.rows));
  }
}

Matrix TiledHead::finish() {
  kernels_.softmax_log_probs(state_.top(hidden_.rows), log_probs_.top(hidden_.rows));
  return log_probs_.top(hidden_.rows);
}

Matrix TiledHead::backward(std::span<const float> token_weights) {
  const int64_t tokens = hidden_.rows;
  const Matrix grad = running_.top(tokens);
  const Matrix target_scales = target_scales_.top(tokens);
  kernels_.copy(ops::host_matrix(token_weights), token_weights_.top(tokens).flat());
  kernels_.softmax_scales(
      {state_.top(tokens), token_weights_.top(tokens), {}, scales_.top(tokens), target_scales, options_.logit_cap});
  kernels_.scale_rows(grad, scales_.top(tokens), grad);
  kernels_.scale_rows(target_rows_.top(tokens), target_scales, grad, Write::kAdd);
  if (options_.trained) kernels_.scale_rows(hidden_, target_scales, target_rows_.top(tokens));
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
    const Matrix scales = tile.tokens_of(scales_);
    if (!kept_.empty()) {
      const Matrix max_then = kept ? tile.tokens_of(kept_max_).col_range(tile.column, 1) : Matrix();
      kernels_.softmax_scales({tile.tokens_of(state_), tile.tokens_of(token_weights_), max_then, scales});
    }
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
      {tile.tokens_of(hidden_), transposed(tile.ids_of(weight)), logits, Write::kOverwrite, options_.int8});
  if (options_.logit_cap != 0) kernels_.soft_cap(logits, options_.logit_cap);
  const Matrix others = for_backward_ ? exponentials(tile) : Matrix();
  kernels_.softmax_tile(logits, tile.first_id, tile.tokens_of(targets_), state, others, running);
  if (options_.logit_cap != 0 && others) kernels_.soft_cap_backward(logits, options_.logit_cap, others);
}

}  // namespace shardtune::model
