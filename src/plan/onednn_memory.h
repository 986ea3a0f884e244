#pragma once

#include <algorithm>

#include "ops/tuned/bf16_matmul.h"
#include "ops/tuned/vector_instructions.h"
#include "plan/engine.h"

// The memory that oneDNN takes, measured as a part of runs' peaks.
namespace shardtune::planning {

constexpr int64_t kOneDnnBytes = int64_t{44} << 20;  // Untouched if our own matmuls do all the work.
// It compiles its matmuls for each size of micro-batch, and keeps those of so many sizes.
constexpr int64_t kMostCompiledSizes = 10;

// After micro-batches of so many `sizes`.
inline int64_t onednn_bytes(const model::Architecture& model, const EngineOptions& options, int64_t sizes) {
  constexpr int64_t kBytesPerSize = int64_t{16} << 20;  // Beyond the first two.
  if (options.store.on_gpu || options.kernels != recipe::KernelChoice::kTuned) return kOneDnnBytes;
  if (ops::tuned::vector_instructions() == "AVX2") return 0;
  // Routers and DoRA's norms are fp32 in any run, but only the first have a row for each token.
  if (options.decoder.compute == ops::DType::kBF16 && !ops::tuned::bf16_goes_to_onednn() && !model.config.has_experts())
    return model.adapter && model.adapter->dora ? kOneDnnBytes : 0;
  return kOneDnnBytes + kBytesPerSize * (std::clamp<int64_t>(sizes, 2, kMostCompiledSizes) - 2);
}

}  // namespace shardtune::planning
