#pragma once

#include <unordered_map>

#include "model/architecture.h"
#include "ops/memory.h"

namespace shardtune::model {

// The memory of a model's side values and their gradients, with a row for each token of a pass. A value that the
// backward pass reads has its own. The others, and all gradients, share theirs with those of layers that are done.
class SideValues {
 public:
  // The backward pass goes down to the layer `lowest_backward`, which is past the last if there is none. Those
  // below `lowest_kept` are recomputed.
  SideValues(const Architecture& model, ops::Arena& arena, int64_t tokens, ops::DType compute, int64_t lowest_backward,
             int64_t lowest_kept);

  const ops::Matrix& value(const SideValue& side) const { return entries_.at(&side).value; }
  const ops::Matrix& gradient(const SideValue& side) const { return entries_.at(&side).gradient; }

  // Whether this is the first block that the backward pass meets of those that have it.
  bool ends_at(const SideValue& side, const BlockPlan& block) const { return entries_.at(&side).last_block == &block; }

 private:
  struct Entry {
    int64_t first_layer = 0;
    int64_t last_layer = 0;
    const BlockPlan* last_block = nullptr;
    ops::Matrix value;
    ops::Matrix gradient;
  };

  std::unordered_map<const SideValue*, Entry> entries_;
};

}  // namespace shardtune::model
