#pragma once

#include "ops/kernels.h"
#include "optim/options.h"
#include "shard/sharded_store.h"

namespace shardtune::optim {

// Muon, as torch.optim.Muon has it, up to the change of the weights. It updates the momentum of each hidden matrix with
// `grad_scale` times its gradient, and replaces that gradient with the orthogonalised momentum, times the factor by
// which the rate is adjusted for its shape. Every rank calls it.
void orthogonalise_gradients(const OptimizerOptions& options, float grad_scale, ops::Kernels& kernels,
                             shard::ShardedStore& store);

}  // namespace shardtune::optim
