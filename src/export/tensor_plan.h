#pragma once

#include <cstdint>
#include <vector>

#include "export/stored_tensor.h"

namespace shardtune::exporting {

// How one tensor of the output is made. In fp32, and rounded once at the end, it is
//
//   start + scale * (b a, or its transpose)      normalised and multiplied by `magnitude` under DoRA, or
//   start + scale * addend,                      or
//   start, with `replaced_rows` taken from `replacement`.
//
// A fused stack of experts that an adapter changes is instead its `parts`, end to end: matrices, each made like that.
struct TensorPlan {
  bool is_changed() const { return a || addend || replacement || !parts.empty(); }

  weights::TensorInfo info;  // As written.
  StoredTensor start;
  float scale = 1;

  StoredTensor a;           // [rank, inputs]
  StoredTensor b;           // [outputs, rank]
  StoredTensor magnitude;   // [outputs]
  bool transposed = false;  // `start` is [inputs, outputs], as embeddings and GPT-2's weights are.

  StoredTensor addend;

  StoredTensor replacement;
  std::vector<int64_t> replaced_rows;

  std::vector<TensorPlan> parts;  // They are written in the type of `info`, whatever their own.
};

}  // namespace shardtune::exporting
