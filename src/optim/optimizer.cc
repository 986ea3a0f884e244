#include "optim/optimizer.h"

#include "optim/muon.h"
#include "optim/update.h"

namespace shardtune::optim {

std::vector<shard::StateVector> optimizer_state(const OptimizerOptions& options) {
  std::vector<shard::StateVector> state;
  if (options.name == Optimizer::kAdamW8Bit) {
    state = {{"exp_avg", ops::Code::kSigned8}, {"exp_avg_sq", ops::Code::kUnsigned8}};
  } else if (options.name == Optimizer::kMuon) {
    state = {{.name = "exp_avg", .only_for_matrices = false}, {.name = "exp_avg_sq", .only_for_matrices = false}};
    if (options.momentum_factor() > 0) state.push_back({.name = "momentum_buffer", .only_for_matrices = true});
  } else if (options.name != Optimizer::kSgd) {
    state = {{"exp_avg"}, {"exp_avg_sq"}};
  } else if (options.momentum_factor() > 0) {
    state = {{"momentum_buffer"}};
  }
  if (options.sync != Sync::kEveryStep) state.push_back({"synced_weight"});
  if (options.sync == Sync::kDiLoCo) state.push_back({"outer_momentum"});
  return state;
}

void apply_optimizer(const OptimizerOptions& options, int64_t step, double rate, double grad_norm,
                     ops::Kernels& kernels, shard::ShardedStore& store) {
  const Update update = Update::of(options, step, rate, grad_norm);
  if (options.name == Optimizer::kMuon) orthogonalise_gradients(options, update.grad_scale(), kernels, store);
  store.update([&](const shard::OwnedTile& tile) {
    if (!tile.layout.whole_matrices)
      return update.apply(kernels, tile.layout.second_rate, tile.grad, tile.state, tile.rounded);
    // What is left of Muon is plain SGD, in which an L2 penalty is the same as decoupled decay.
    const ops::SgdStep& own = update.sgd[tile.layout.second_rate ? 1 : 0];
    kernels.sgd({tile.state[0], tile.grad, {}, tile.rounded}, {.l2 = own.l2, .rate = own.rate});
  });
}

}  // namespace shardtune::optim
