#include "model/decoding_state.h"

#include "ops/kernels.h"

namespace shardtune::model {

DecodingState::DecodingState(const Config& config, ops::Arena& arena, int64_t texts, int64_t rows, ops::DType compute) {
  const auto make = [&](bool is_per_text, int64_t width, Buffer::Type type) {
    const ops::Matrix matrix = arena.matrix(is_per_text ? texts : rows, width, type_of(type, compute));
    (is_per_text ? by_text_ : by_token_).push_back(matrix);
    return matrix;
  };
  for (const Layer& layer : config.layers) {
    auto& of_layer = buffers_.emplace_back();
    for (const auto& block : layer.blocks) {
      auto& of_block = of_layer.emplace_back();
      for (const Buffer& buffer : block->buffers()) {
        of_block.push_back(buffer.is_state() ? make(buffer.use == Buffer::Use::kTextState, buffer.width, buffer.type)
                                             : ops::Matrix());
      }
      for (const Side& side : block->sides()) {
        if (side->kind == SideValue::Kind::kCached && !sides_.contains(side.get()))
          sides_[side.get()] = make(/*is_per_text=*/false, side->width, side->type);
      }
    }
  }
}

void DecodingState::copy(ops::Kernels& kernels, const DecodingState& source, const Place& from, const Place& to,
                         int64_t tokens) const {
  if (tokens == 0) return;
  for (size_t i = 0; i < by_token_.size(); ++i)
    kernels.copy(source.by_token_[i].row_range(from.first_row, tokens), by_token_[i].row_range(to.first_row, tokens));
  for (size_t i = 0; i < by_text_.size(); ++i)
    kernels.copy(source.by_text_[i].row_range(from.slot, 1), by_text_[i].row_range(to.slot, 1));
}

void DecodingState::zero_rows(ops::Kernels& kernels, int64_t first_row, int64_t rows) const {
  for (const ops::Matrix& matrix : by_token_) kernels.zero(matrix.row_range(first_row, rows));
}

}  // namespace shardtune::model
