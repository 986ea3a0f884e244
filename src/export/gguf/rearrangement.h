#pragma once

#include <vector>

#include "export/gguf/architecture.h"
#include "model/gguf_model.h"

namespace shardtune::exporting::gguf {

// A module's weight or bias, as the model's files have it: [experts, outputs, inputs].
struct StoredModule {
  std::vector<TensorPlan> plans;
  int64_t experts = 0;  // 0 if it lacks that dimension.
  int64_t outputs = 0;
  int64_t inputs = 0;          // Likewise.
  bool is_transposed = false;  // The last two are swapped.
  bool is_apart = false;       // Each expert in turn has a tensor, or several that share its outputs evenly.
};

// Adds a tensor for each of the pieces, which have their whole names, and the inputs that fill those.
void rearrange(const StoredModule& stored, const std::vector<model::GgufPiece>& pieces, Architecture& architecture);

}  // namespace shardtune::exporting::gguf
