#pragma once

#include "unit/unit.h"

// A linear weight as the store lends it: in a round of sampling, that may be its codes or a packed copy.
namespace shardtune::model {

// Makes the matmul from whichever form has the fewest bytes to read. `call.weight` is `lent.weight`.
inline void multiply_by_lent(ops::Kernels& kernels, ops::WeightMatmul call, const unit::ParameterView& lent) {
  if (call.int8 && lent.int8) return kernels.multiply_by_int8(call, lent.int8);
  if (lent.coded) return kernels.multiply_by_codes(call, lent.coded);
  call.panels = lent.panels;
  kernels.multiply_by_weight(call);
}

// The weight's values.
inline const ops::Matrix& decoded(ops::Kernels& kernels, const unit::ParameterView& lent) {
  const ops::CodedWeight& coded = lent.coded;
  if (coded) kernels.dequantise(coded.code, coded.words, lent.weight.shaped(coded.words.rows, ops::kBlockElements));
  return lent.weight;
}

}  // namespace shardtune::model
