#pragma once

#include "ops/kernels.h"
#include "shard/sharded_store.h"
#include "step/options.h"

namespace shardtune::step {

// The mean of the gradient, and of its square.
inline constexpr int kAdamWVectors = 2;

// After those come the weights of the last sync, and DiLoCo's momentum.
constexpr int optimizer_vectors(const OptimizerOptions& options) {
  return kAdamWVectors + (options.sync == Sync::kDiLoCo ? 2 : options.sync == Sync::kLocalSgd ? 1 : 0);
}

// Clips and applies the store's gradients as torch.nn.utils.clip_grad_norm_ and torch.optim.AdamW do.
// `step` counts from 1.
void apply_adamw(const OptimizerOptions& options, int64_t step, double rate, double grad_norm, ops::Kernels& kernels,
                 shard::ShardedStore& store);

}  // namespace shardtune::step
