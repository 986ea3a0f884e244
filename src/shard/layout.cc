#include "shard/layout.h"

#include <algorithm>
#include <charconv>
#include <numeric>

#include "base/quantity.h"
#include "unit/name_pattern.h"

namespace shardtune::shard {
namespace {

using ops::DType;

// Codes would save little on smaller tensors, which are mostly norms and biases. bitsandbytes draws the same line.
constexpr int64_t kFewestCodedElements = 4096;

int64_t whole_size(const unit::Parameter& parameter) {
  return std::reduce(parameter.shape.begin(), parameter.shape.end(), int64_t{1}, std::multiplies());
}

// Trained and decoded weights are seen in the compute type. Others keep their own, unless the compute type is narrower.
DType natural_type(const unit::Parameter& parameter, DType compute) {
  if (parameter.keeps_fp32) return DType::kF32;
  return parameter.trained || parameter.code || compute != DType::kF32 ? compute : parameter.stored;
}

Placement place(const unit::Parameter& parameter, const StoreOptions& options, int ranks) {
  const bool whole = ranks == 1 || std::ranges::any_of(options.keep_whole, [&](const std::string& entry) {
                       return keeps_whole(entry, parameter);
                     });
  const Strategy strategy = whole ? Strategy::kNoShard : options.strategy;
  // Offloaded sums in fixed point would have to come back whole to be reduced.
  const bool shards_sums = options.exact && options.offload != Offload::kNone && strategy == Strategy::kOptim;
  Placement placement{.trained = parameter.trained,
                      .type = natural_type(parameter, options.compute),
                      .weights_sharded = strategy == Strategy::kOptimGradsParams,
                      .grads_sharded = parameter.trained && (strategy >= Strategy::kOptimGrads || shards_sums),
                      .code = parameter.code};
  expect(!parameter.trained || !parameter.code, "quantised weights to be frozen");
  if (parameter.trained) {
    // A code's blocks count from the start of the tensor.
    placement.coded_state =
        whole_size(parameter) >= kFewestCodedElements && parameter.first_element() % ops::kBlockElements == 0 &&
        std::ranges::any_of(options.optimizer_state, [](const StateVector& vector) { return vector.code.has_value(); });
    placement.whole_matrices = options.whole_matrices && parameter.is_hidden_matrix;
    placement.second_rate = std::ranges::any_of(
        options.second_rate, [&](const std::string& pattern) { return unit::name_matches(parameter.name, pattern); });
  }
  if (parameter.trained ? strategy >= Strategy::kOptim : placement.weights_sharded) placement.owners = ranks;
  if (placement.owners == 1 || placement.code || parameter.keeps_fp32 || !options.gather_type) return placement;

  placement.type = options.gather_type == GatherType::kFp32 ? natural_type(parameter, DType::kF32) : DType::kBF16;
  // A norm's gains lie close to each other, and three bits would merge them.
  placement.fp8 = options.gather_type == GatherType::kFp8 && parameter.shape.size() > 1;
  return placement;
}

}  // namespace

std::vector<Piece> FlatLayout::pieces_in(Range range) const {
  std::vector<Piece> pieces;
  for (const Piece& whole : parameters) {
    const int64_t begin = std::max(whole.offset, range.first);
    const int64_t end = std::min(whole.offset + whole.count, range.first + range.count);
    if (begin < end) pieces.push_back({whole.parameter, begin - whole.offset, end - begin, begin - range.first});
  }
  return pieces;
}

void FlatLayout::zero_gaps(ops::Kernels& kernels, Range range, const ops::Matrix& values) const {
  int64_t covered = 0;
  for (const Piece& piece : pieces_in(range)) {
    if (covered < piece.offset) kernels.zero(values.col_range(covered, piece.offset - covered));
    covered = piece.offset + piece.count;
  }
  if (covered < range.count) kernels.zero(values.col_range(covered, range.count - covered));
}

std::vector<FlatLayout> lay_out(const unit::Unit& unit, const StoreOptions& options, int ranks) {
  std::vector<FlatLayout> layouts;
  for (int index = 0; index < std::ssize(unit.parameters); ++index) {
    const unit::Parameter& parameter = unit.parameters[index];
    const Placement placement = place(parameter, options, ranks);
    auto layout = std::ranges::find_if(layouts, [&](const Placement& other) { return other == placement; });
    if (layout == layouts.end()) layout = layouts.insert(layout, {placement});
    layout->parameters.push_back({index, 0, parameter.size(), layout->elements});
    layout->elements += round_up(parameter.size(), ops::kBlockElements);
  }
  for (FlatLayout& layout : layouts) {
    layout.shard_elements = round_up(ceil_div(layout.elements, layout.owners), ops::kBlockElements);
    layout.elements = layout.shard_elements * layout.owners;
  }
  return layouts;
}

bool keeps_whole(const std::string& entry, const unit::Parameter& parameter) {
  double most = 0;
  const char* const end = entry.data() + entry.size();
  if (std::from_chars(entry.data(), end, most).ptr == end) return static_cast<double>(whole_size(parameter)) <= most;
  return unit::name_matches(parameter.name, entry);
}

}  // namespace shardtune::shard
