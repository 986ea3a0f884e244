#pragma once

#include <vector>

#include "shard/flat.h"

namespace shardtune::shard {

// The frozen weights that matmuls round to 8 bits, rounded once for all rounds of sampling.
class Int8Copies {
 public:
  // Without `wanted` it takes no memory, and does nothing.
  Int8Copies(bool wanted, const Flats& flats, ops::Arena& arena);

  bool has_any(int unit) const;

  // From the unit's weights, decoded.
  void round(int unit, const unit::UnitView& view, ops::Kernels& kernels) const;

  void lend(int unit, unit::UnitView& view) const;

 private:
  struct Copy {
    const unit::Parameter* parameter;
    int index;  // In the unit.
    ops::Matrix words;
  };

  std::vector<std::vector<Copy>> copies_;  // By unit.
};

}  // namespace shardtune::shard
