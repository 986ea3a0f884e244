#include "model/heads/divergence_head.h"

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

struct DivergenceHead::Tile {
  Matrix tokens_of(const Matrix& per_token) const { return per_token.row_range(first_token, pair.student.rows); }
  Matrix ids_of(const Matrix& block) const { return block.row_range(first_row, pair.student.cols); }

  int64_t first_token;
  int64_t first_row;  // In its block.
  ops::DivergenceTile pair;
};

DivergenceHead::DivergenceHead(const Architecture& student, const TeacherHead& teacher, ops::Kernels& kernels,
                               ops::Arena& arena, unit::UnitStore& store, const HeadOptions& options)
    : student_(student),
      teacher_(teacher),
      kernels_(kernels),
      store_(store),
      options_(options),
      vocabulary_(std::min(student.config.vocabulary, teacher.model.config.vocabulary)),
      labels_(arena.use_for(ops::Purpose::kWorkspace).matrix(options.tokens, 1, DType::kI32)),
      state_(arena.matrix(options.tokens, ops::kDivergenceStateSize, DType::kF32)),
      values_(arena.matrix(options.tokens, 1, DType::kF32)),
      empty_state_(arena.is_real() ? state_.size() : 0) {
  for (size_t i = 0; i < empty_state_.size(); i += ops::kDivergenceStateSize)
    empty_state_[i + ops::kStudentMax] = empty_state_[i + ops::kTeacherMax] = -std::numeric_limits<float>::infinity();
  const int64_t block_rows = std::ranges::max(student.head, {}, &VocabularyBlock::ids).ids;
  HeadTile& tile = options_.tile = divergence_tile(options.tile);
  tile = {std::min(tile.tokens, options.tokens), std::min(tile.ids, block_rows)};
  teacher_rows_ = arena.matrix(block_rows, teacher.model.config.hidden, options.compute);
  logits_ = arena.matrix(tile.tokens, tile.ids, DType::kF32);
  teacher_logits_ = arena.matrix(tile.tokens, tile.ids, DType::kF32);
  const int64_t trained_tokens = options.trained_tokens;
  if (trained_tokens == 0) return;

  const int64_t terms = teacher.loss.terms();
  const int64_t width = student.config.hidden;
  const int64_t tile_tokens = std::min(trained_tokens, tile.tokens);
  terms_ = arena.matrix(tile_tokens, terms * tile.ids, options.compute);
  running_ = arena.matrix(trained_tokens, terms * width, DType::kF32);
  scales_ = arena.matrix(trained_tokens, terms + 1, DType::kF32);
  grad_ = arena.matrix(trained_tokens, width, DType::kF32);
  token_weights_ = arena.matrix(trained_tokens, 1, DType::kF32);
  if (options.trained) weighted_hidden_ = arena.matrix(tile_tokens, width, options.compute);
}

int64_t DivergenceHead::shared_ids(const VocabularyBlock& block) const {
  return std::clamp<int64_t>(vocabulary_ - block.first_id, 0, block.ids);
}

// Calls body(the teacher's block, first id, ids) for those that overlap one of the student's.
template <typename Body>
void DivergenceHead::for_each_teacher_block(const VocabularyBlock& block, const Body& body) const {
  for (const VocabularyBlock& other : teacher_.model.head) {
    const int64_t first = std::max(block.first_id, other.first_id);
    const int64_t end = std::min(block.first_id + block.ids, other.first_id + other.ids);
    if (first < end) body(other, first, end - first);
  }
}

// Computes both heads' logits for each.
template <typename Body>
void DivergenceHead::for_each_tile(const VocabularyBlock& block, const Matrix& weight, const Body& body) {
  const auto compute = [&](const Matrix& in, const Matrix& rows, const Matrix& logits, float cap) {
    kernels_.multiply_by_weight({in, transposed(rows), logits, Write::kOverwrite, options_.int8});
    if (cap != 0) kernels_.soft_cap(logits, cap);
  };
  // Tiles of equal height, so that none is too thin to multiply well.
  const int64_t height = ceil_div(hidden_.rows, std::max<int64_t>(ceil_div(hidden_.rows, options_.tile.tokens), 1));
  for (int64_t row = 0; row < shared_ids(block); row += options_.tile.ids) {
    const int64_t ids = std::min(options_.tile.ids, shared_ids(block) - row);
    for (int64_t token = 0; token < hidden_.rows; token += height) {
      const int64_t tokens = std::min(height, hidden_.rows - token);
      const Tile tile{token,
                      row,
                      {.loss = teacher_.loss,
                       .student = logits_.shaped(tokens, ids),
                       .teacher = teacher_logits_.shaped(tokens, ids),
                       .cap = options_.logit_cap,
                       .first_id = block.first_id + row,
                       .labels = labels_.row_range(token, tokens),
                       .state = state_.row_range(token, tokens)}};
      compute(tile.tokens_of(hidden_), tile.ids_of(weight), tile.pair.student, options_.logit_cap);
      compute(tile.tokens_of(teacher_hidden_), tile.ids_of(teacher_rows_), tile.pair.teacher,
              teacher_.model.config.logit_cap);
      body(tile);
    }
  }
}

void DivergenceHead::add_forward_visits(std::vector<unit::Visit>& visits) const {
  for (int sweeps = teacher_.loss.has_mixture() ? 2 : 1; sweeps > 0; --sweeps) {
    for (const VocabularyBlock& block : student_.head) {
      add_teacher_visits(block, visits);
      visits.push_back({block.unit});
    }
  }
}

void DivergenceHead::add_teacher_visits(const VocabularyBlock& block, std::vector<unit::Visit>& visits) const {
  for_each_teacher_block(block, [&](const VocabularyBlock& other, int64_t /*first*/, int64_t /*ids*/) {
    visits.push_back({teacher_.first_unit + other.unit});
  });
}

void DivergenceHead::take_teacher_rows(const VocabularyBlock& block) {
  for_each_teacher_block(block, [&](const VocabularyBlock& other, int64_t first, int64_t ids) {
    const Matrix& weight = store_.acquire(teacher_.first_unit + other.unit).parameters[0].weight;
    kernels_.copy(weight.row_range(first - other.first_id, ids), teacher_rows_.row_range(first - block.first_id, ids));
    store_.release();
  });
}

Matrix DivergenceHead::forward(const Matrix& hidden, const Matrix& teacher_hidden, std::span<const int32_t> labels,
                               bool for_backward) {
  const int64_t tokens = hidden.rows;
  hidden_ = hidden;
  teacher_hidden_ = teacher_hidden;
  // A student can sample one of its rows of padding.
  host_labels_.clear();
  for (const int32_t label : labels) host_labels_.push_back(std::min(label, static_cast<int32_t>(vocabulary_ - 1)));
  kernels_.copy(ops::host_matrix(std::span(host_labels_)), labels_.top(tokens).flat());
  kernels_.copy(ops::host_matrix(std::span(empty_state_).first(tokens * ops::kDivergenceStateSize)),
                state_.top(tokens).flat());
  if (for_backward) kernels_.zero(running_.top(tokens));

  const bool has_mixture = teacher_.loss.has_mixture();
  if (has_mixture) sweep(/*normalises=*/true, /*measures=*/false, /*for_backward=*/false);
  sweep(/*normalises=*/!has_mixture, /*measures=*/true, for_backward);
  kernels_.divergence_result({teacher_.loss, options_.logit_cap, state_.top(tokens), values_.top(tokens),
                              for_backward ? scales_.top(tokens) : Matrix()});
  return values_.top(tokens);
}

void DivergenceHead::sweep(bool normalises, bool measures, bool for_backward) {
  const int64_t terms = teacher_.loss.terms();
  for (const VocabularyBlock& block : student_.head) {
    take_teacher_rows(block);
    const Matrix& weight = store_.acquire(block.unit).parameters[0].weight;
    for_each_tile(block, weight, [&](const Tile& tile) {
      if (!for_backward) return kernels_.divergence_tile(tile.pair, {normalises, measures});
      const int64_t tokens = tile.pair.student.rows;
      const int64_t ids = tile.pair.student.cols;
      const Matrix running = tile.tokens_of(running_);
      kernels_.divergence_tile(tile.pair, {normalises, measures, terms_.shaped(tokens, terms * ids), running});
      // With a row for each term of each token, one matmul serves them all. It is never in int8, as the terms' sums
      // nearly cancel once the student is good, and their rounding would not.
      kernels_.multiply_by_weight({terms_.shaped(tokens * terms, ids), tile.ids_of(weight),
                                   running.shaped(tokens * terms, hidden_.cols), Write::kAdd});
    });
    if (for_backward && hidden_.rows > 0)
      kernels_.gather_rows(weight, block.first_id, labels_.top(hidden_.rows), grad_.top(hidden_.rows));
    store_.release();
  }
}

Matrix DivergenceHead::backward(std::span<const float> token_weights) {
  const int64_t tokens = hidden_.rows;
  const int64_t terms = teacher_.loss.terms();
  const Matrix grad = grad_.top(tokens);
  const Matrix scales = scales_.top(tokens);
  kernels_.copy(ops::host_matrix(token_weights), token_weights_.top(tokens).flat());
  kernels_.scale_rows(grad, scales.col_range(terms, 1), grad);
  for (int64_t term = 0; term < terms; ++term) {
    kernels_.scale_rows(running_.top(tokens).col_range(term * grad.cols, grad.cols), scales.col_range(term, 1), grad,
                        Write::kAdd);
  }
  kernels_.scale_rows(grad, token_weights_.top(tokens), grad);
  return grad;
}

void DivergenceHead::weight_gradient(const VocabularyBlock& block, const unit::ParameterView& view, Write write) {
  const int64_t reached = hidden_.rows > 0 ? shared_ids(block) : 0;
  if (write == Write::kOverwrite && reached < block.ids)
    kernels_.zero(view.grad.row_range(reached, block.ids - reached));
  for_each_tile(block, view.weight, [&](const Tile& tile) {
    const Matrix grad_logits = terms_.shaped(tile.pair.student.rows, tile.pair.student.cols);
    const Matrix weighted = weighted_hidden_.top(grad_logits.rows);
    kernels_.divergence_gradient(tile.pair, tile.tokens_of(scales_), grad_logits);
    kernels_.scale_rows(tile.tokens_of(hidden_), tile.tokens_of(token_weights_), weighted);
    kernels_.matmul(transposed(grad_logits), weighted, tile.ids_of(view.grad),
                    tile.first_token == 0 ? write : Write::kAdd);
  });
}

}  // namespace shardtune::model
