#include "shard/int8_copies.h"

#include "ops/int8.h"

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

}  // namespace

Int8Copies::Int8Copies(bool wanted, const Flats& flats, ops::Arena& arena) : copies_(flats.size()) {
  for (size_t unit = 0; wanted && unit < flats.size(); ++unit) {
    const std::vector<unit::Parameter>& parameters = flats[unit].front().unit->parameters;
    int64_t words = 0;
    for (int index = 0; index < std::ssize(parameters); ++index) {
      const unit::Parameter& parameter = parameters[index];
      if (parameter.trained || parameter.of_second_model || parameter.factor == unit::Factor::kNone) continue;
      words += copies_[unit].emplace_back(&parameter, index, int8_shape(parameter)).words.size();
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

bool Int8Copies::has_any(int unit) const { return !copies_[unit].empty(); }

void Int8Copies::round(int unit, const unit::UnitView& view, ops::Kernels& kernels) const {
  for (const auto& [parameter, index, words] : copies_[unit]) {
    const int64_t height = parameter->matrix_rows();
    const int64_t kept_height = words.rows / matrices_in(*parameter);
    for (int64_t i = 0; i < matrices_in(*parameter); ++i) {
      const Matrix weight = view.parameters[index].weight.row_range(i * height, height);
      kernels.round_to_int8({weight, has_outputs_in_rows(*parameter)}, words.row_range(i * kept_height, kept_height));
    }
  }
}

void Int8Copies::lend(int unit, unit::UnitView& view) const {
  for (const Copy& copy : copies_[unit]) view.parameters[copy.index].int8 = copy.words;
}

}  // namespace shardtune::shard
