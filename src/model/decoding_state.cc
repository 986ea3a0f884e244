#include "model/decoding_state.h"

namespace shardtune::model {

DecodingState::DecodingState(const Config& config, ops::Arena& arena, int64_t texts, int64_t rows, ops::DType compute) {
  for (const Layer& layer : config.layers) {
    auto& of_layer = buffers_.emplace_back();
    for (const auto& block : layer.blocks) {
      auto& of_block = of_layer.emplace_back();
      for (const Buffer& buffer : block->buffers()) {
        const bool is_per_text = buffer.use == Buffer::Use::kTextState;
        can_rewind_ &= !is_per_text;
        of_block.push_back(buffer.is_state()
                               ? arena.matrix(is_per_text ? texts : rows, buffer.width, type_of(buffer.type, compute))
                               : ops::Matrix());
      }
      for (const Side& side : block->sides()) {
        if (side->kind == SideValue::Kind::kCached && !sides_.contains(side.get()))
          sides_[side.get()] = arena.matrix(rows, side->width, type_of(side->type, compute));
      }
    }
  }
}

int64_t DecodingState::bytes(const Config& config, int64_t texts, int64_t rows, ops::DType compute) {
  if (rows == 0) return 0;
  ops::Arena counter = ops::Arena::imaginary();
  const DecodingState state(config, counter, texts, rows, compute);
  return counter.bytes(ops::Purpose::kWorkspace, ops::Place::kDevice);
}

}  // namespace shardtune::model
