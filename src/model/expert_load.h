#pragma once

#include <map>
#include <span>
#include <vector>

#include "model/config.h"
#include "ops/memory.h"

namespace shardtune::model {

// How a model's routers spread the tokens of some passes over their experts. It is empty for a model without any.
class ExpertLoad {
 public:
  ExpertLoad(const Config& config, ops::Kernels& kernels, ops::Arena& arena);

  int64_t experts() const { return experts_; }

  // Forgets the passes so far. `with_shares` says whether those to come are to measure the shares too.
  void clear(bool with_shares);
  void clear_shares() { kernels_.zero(shares_); }

  // [routers, experts]: how often each was chosen.
  std::span<const double> counts() const { return counts_; }

  // For each expert, the sum over all routers and tokens of its score's share of all the scores. Waits for the device.
  std::vector<double> shares() const;

  // From now on, backward passes add the gradient of the sum of these times the shares.
  void set_slopes(std::span<const float> slopes);

  // For routers. `chosen` is on the host, and the other two are [1, experts] or absent.
  void count(int64_t layer, const ops::Matrix& chosen);
  ops::Matrix shares_to_add_to() const { return measures_shares_ ? shares_ : ops::Matrix(); }
  ops::Matrix slopes() const { return has_slopes_ ? slopes_ : ops::Matrix(); }

 private:
  ops::Kernels& kernels_;
  int64_t experts_ = 0;
  std::map<int64_t, int64_t> router_of_layer_;
  std::vector<double> counts_;
  ops::Matrix shares_;
  ops::Matrix slopes_;
  bool measures_shares_ = false;
  bool has_slopes_ = false;
};

}  // namespace shardtune::model
