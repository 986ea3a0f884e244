#include "model/expert_load.h"

#include <algorithm>

namespace shardtune::model {

ExpertLoad::ExpertLoad(const Config& config, ops::Kernels& kernels, ops::Arena& arena) : kernels_(kernels) {
  for (int64_t layer = 0; layer < std::ssize(config.layers); ++layer) {
    for (const auto& block : config.layers[layer].blocks) {
      if (block->routed_experts() == 0) continue;
      expect(experts_ == 0 || experts_ == block->routed_experts(), "as many experts for every router");
      experts_ = block->routed_experts();
      router_of_layer_.emplace(layer, std::ssize(router_of_layer_));
    }
  }
  if (experts_ == 0) return;
  counts_.resize(router_of_layer_.size() * experts_);
  shares_ = arena.matrix(1, experts_, ops::DType::kF32);
  slopes_ = arena.matrix(1, experts_, ops::DType::kF32);
}

void ExpertLoad::clear(bool with_shares) {
  std::ranges::fill(counts_, 0);
  measures_shares_ = with_shares;
  if (with_shares) clear_shares();
}

std::vector<double> ExpertLoad::shares() const {
  std::vector<float> on_host(experts_);
  kernels_.copy(shares_, ops::host_matrix(std::span(on_host)));
  return {on_host.begin(), on_host.end()};
}

void ExpertLoad::set_slopes(std::span<const float> slopes) {
  kernels_.copy(ops::host_matrix(slopes), slopes_);
  has_slopes_ = true;
}

void ExpertLoad::count(int64_t layer, const ops::Matrix& chosen) {
  double* const own = &counts_[router_of_layer_.at(layer) * experts_];
  for (const int32_t expert : std::span(chosen.row<int32_t>(0), chosen.size())) ++own[expert];
}

}  // namespace shardtune::model
