#pragma once

#include <vector>

#include "shard/flat.h"

namespace shardtune::shard {

// The frozen weights in the form that matmuls would otherwise make each time, for all rounds of sampling. That is
// panels if the model computes in bf16, and else 8 bits.
class PackedCopies {
 public:
  // Without `wanted` it takes no memory, and does nothing.
  PackedCopies(bool wanted, ops::DType compute, const Flats& flats, ops::Arena& arena);

  bool has_any(int unit) const;

  // From the unit's weights, decoded.
  void pack(int unit, const unit::UnitView& view, ops::Kernels& kernels) const;

  void lend(int unit, unit::UnitView& view) const;

 private:
  struct Copy {
    const unit::Parameter* parameter;
    int index;  // In the unit.
    ops::Matrix words;
  };

  bool in_panels_;
  std::vector<std::vector<Copy>> copies_;  // By unit.
};

}  // namespace shardtune::shard
