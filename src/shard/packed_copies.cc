#include "shard/packed_copies.h"

#include <algorithm>

#include "ops/int8.h"
#include "ops/tuned/bf16_matmul.h"

namespace shardtune::shard {
namespace {

using ops::Matrix;

int64_t matrices_in(const unit::Parameter& parameter) { return parameter.rows / parameter.matrix_rows(); }
bool has_outputs_in_rows(const unit::Parameter& parameter) {
  return parameter.factor == unit::Factor::kOutputsByInputs;
}

// Its shape, with no memory yet.
Matrix int8_shape(const unit::Parameter& parameter) {
  const int64_t outputs = has_outputs_in_rows(parameter) ? parameter.matrix_rows() : parameter.cols();
  const int64_t inputs = has_outputs_in_rows(parameter) ? parameter.cols() : parameter.matrix_rows();
  return {.rows = matrices_in(parameter) * ops::int8::kept_rows(outputs), .cols = ops::int8::kept_words(inputs)};
}

// Weights in a code were asked to stay small, and a gather may have a type of its own.
bool is_kept_in_bf16(const std::vector<Flat>& flats, int parameter) {
  return std::ranges::any_of(flats, [&](const Flat& flat) {
    const FlatLayout& layout = flat.layout;
    return layout.type == ops::DType::kBF16 && !layout.code &&
           std::ranges::count(layout.parameters, parameter, &Piece::parameter) > 0;
  });
}

// Empty if matmuls would not read it.
Matrix panels_shape(const std::vector<Flat>& flats, int index) {
  const unit::Parameter& parameter = flats.front().unit->parameters[index];
  const bool is_read = has_outputs_in_rows(parameter) && !parameter.is_stack && is_kept_in_bf16(flats, index) &&
                       ops::tuned::fills_bf16_panels(parameter.rows, parameter.cols());
  return is_read ? Matrix{.rows = parameter.rows, .cols = parameter.cols() / 2} : Matrix();
}

}  // namespace

PackedCopies::PackedCopies(bool wanted, ops::DType compute, const Flats& flats, ops::Arena& arena)
    : in_panels_(compute == ops::DType::kBF16), copies_(flats.size()) {
  for (size_t unit = 0; wanted && unit < flats.size(); ++unit) {
    const std::vector<unit::Parameter>& parameters = flats[unit].front().unit->parameters;
    int64_t words = 0;
    for (int index = 0; index < std::ssize(parameters); ++index) {
      const unit::Parameter& parameter = parameters[index];
      if (parameter.trained || parameter.of_second_model || parameter.factor == unit::Factor::kNone) continue;
      const Matrix shape = in_panels_ ? panels_shape(flats[unit], index) : int8_shape(parameter);
      if (shape.size() > 0) copies_[unit].emplace_back(&parameter, index, shape);
      words += shape.size();
    }
    if (words == 0) continue;
    // Neighbours stay neighbours, so that one matmul can serve them.
    const Matrix memory = arena.use_for(ops::Purpose::kHeldWeights).matrix(1, words, ops::DType::kI32);
    for (int64_t used = 0; Copy& copy : copies_[unit]) {
      copy.words = memory.col_range(used, copy.words.size()).shaped(copy.words.rows, copy.words.cols);
      used += copy.words.size();
    }
  }
}

bool PackedCopies::has_any(int unit) const { return !copies_[unit].empty(); }

void PackedCopies::pack(int unit, const unit::UnitView& view, ops::Kernels& kernels) const {
  for (const auto& [parameter, index, words] : copies_[unit]) {
    if (in_panels_) {
      ops::tuned::pack_bf16_weight(view.parameters[index].weight, words);
      continue;
    }
    const int64_t height = parameter->matrix_rows();
    const int64_t kept_height = words.rows / matrices_in(*parameter);
    for (int64_t i = 0; i < matrices_in(*parameter); ++i) {
      const Matrix weight = view.parameters[index].weight.row_range(i * height, height);
      kernels.round_to_int8({weight, has_outputs_in_rows(*parameter)}, words.row_range(i * kept_height, kept_height));
    }
  }
}

void PackedCopies::lend(int unit, unit::UnitView& view) const {
  const auto form = in_panels_ ? &unit::ParameterView::panels : &unit::ParameterView::int8;
  for (const Copy& copy : copies_[unit]) view.parameters[copy.index].*form = copy.words;
}

}  // namespace shardtune::shard
