#pragma once

#include <span>
#include <string_view>

#include "base/random.h"
#include "ops/matrix.h"

// Rounding that keeps what training did.
//
// A base's weights lie on its 16-bit grid, and a short run moves most of them by less than half a step of it. Rounding
// to nearest then puts them back, and so takes away most of what was learnt. Rounding up or down at random, with the
// odds that make the mean exact, keeps the change in every sum over a row.
namespace shardtune::exporting {

class StochasticRounding {
 public:
  // The draws depend on a tensor's name and an element's index alone, so a model gets the same bits wherever and in
  // whatever tiles it is written.
  StochasticRounding(std::string_view tensor, ops::DType type);

  bool drops_bits() const { return dropped_bits_ != 0; }

  // Moves each of `values` to one of the two numbers of the type around it. With fp32 it does nothing.
  void apply(int64_t first_element, std::span<float> values) const;

  // The same, unless rounding to nearest, which has the smaller error, keeps their change from `start` too.
  void apply_if_needed(int64_t first_element, std::span<const float> start, std::span<float> values) const;

 private:
  RandomStream random_;
  uint32_t dropped_bits_;  // A mask.
};

}  // namespace shardtune::exporting
