#include "shard/layout.h"

#include <algorithm>

#include "base/quantity.h"

namespace shardtune::shard {

std::vector<Piece> FlatLayout::pieces_of(int rank) const {
  const int64_t shard_begin = rank * shard_elements;
  std::vector<Piece> pieces;
  for (const Piece& whole : parameters) {
    const int64_t begin = std::max(whole.offset, shard_begin);
    const int64_t end = std::min(whole.offset + whole.count, shard_begin + shard_elements);
    if (begin < end) pieces.push_back({whole.parameter, begin - whole.offset, end - begin, begin - shard_begin});
  }
  return pieces;
}

std::vector<FlatLayout> lay_out(const unit::Unit& unit, ops::DType compute, int ranks) {
  std::vector<FlatLayout> layouts;
  for (int index = 0; index < std::ssize(unit.parameters); ++index) {
    const unit::Parameter& parameter = unit.parameters[index];
    const ops::DType type = parameter.trained || compute != ops::DType::kF32 ? compute : parameter.stored;
    auto layout = std::ranges::find_if(
        layouts, [&](const FlatLayout& other) { return other.trained == parameter.trained && other.type == type; });
    if (layout == layouts.end()) layout = layouts.insert(layout, {.trained = parameter.trained, .type = type});
    layout->parameters.push_back({index, 0, parameter.size(), layout->elements});
    layout->elements += round_up(parameter.size(), ops::kBlockElements);
  }
  for (FlatLayout& layout : layouts) {
    layout.shard_elements = round_up(ceil_div(layout.elements, ranks), ops::kBlockElements);
    layout.elements = layout.shard_elements * ranks;
  }
  return layouts;
}

}  // namespace shardtune::shard
