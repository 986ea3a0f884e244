#include "model/side_values.h"

#include <algorithm>
#include <vector>

namespace shardtune::model {
namespace {

// Matrices that are each in use over a span of layers, asked for in the order in which their spans begin.
class SpanPool {
 public:
  SpanPool(ops::Arena& arena, int64_t rows) : arena_(arena), rows_(rows) {}

  ops::Matrix take(int64_t first_layer, int64_t last_layer, int64_t cols, ops::DType type, ops::Place place) {
    auto found = std::ranges::find_if(loans_, [&](const Loan& loan) {
      return loan.last_layer < first_layer && loan.matrix.cols == cols && loan.matrix.type == type &&
             loan.matrix.place == place;
    });
    if (found == loans_.end())
      found = loans_.insert(found, {arena_.use_for(ops::Purpose::kWorkspace).matrix(rows_, cols, type, place)});
    found->last_layer = last_layer;
    return found->matrix;
  }

 private:
  struct Loan {
    ops::Matrix matrix;
    int64_t last_layer = 0;
  };

  ops::Arena& arena_;
  int64_t rows_;
  std::vector<Loan> loans_;
};

}  // namespace

SideValues::SideValues(const Architecture& model, ops::Arena& arena, int64_t tokens, ops::DType compute,
                       int64_t lowest_backward, int64_t lowest_kept) {
  std::vector<const SideValue*> in_order;
  for (int64_t layer = 0; layer < std::ssize(model.layers); ++layer) {
    for (const BlockPlan& plan : model.layers[layer].blocks) {
      for (const Side& side : plan.block->sides()) {
        const auto [entry, is_new] = entries_.try_emplace(side.get(), Entry{.first_layer = layer});
        if (is_new) in_order.push_back(side.get());
        entry->second.last_layer = layer;
        entry->second.last_block = &plan;
      }
    }
  }
  SpanPool values(arena, tokens);
  SpanPool gradients(arena, tokens);
  for (const SideValue* side : in_order) {
    using enum SideValue::Kind;
    Entry& entry = entries_.at(side);
    const bool goes_backward = entry.last_layer >= lowest_backward;
    if (side->kind == kSaved && entry.last_layer < lowest_kept) continue;
    const ops::DType type = type_of(side->type, compute);
    const ops::Place place = side->kind == kOnHost ? ops::Place::kHost : ops::Place::kDevice;
    entry.value = goes_backward ? arena.use_for(ops::Purpose::kActivations).matrix(tokens, side->width, type, place)
                                : values.take(entry.first_layer, entry.last_layer, side->width, type, place);
    if (goes_backward && (side->kind == kDifferentiable || side->kind == kCached))
      entry.gradient = gradients.take(entry.first_layer, entry.last_layer, side->width, ops::DType::kF32, place);
  }
  arena.use_for(ops::Purpose::kWorkspace);
}

}  // namespace shardtune::model
