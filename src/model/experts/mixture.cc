#include "model/experts/mixture.h"

#include <algorithm>

#include "base/quantity.h"
#include "model/experts/expert_group.h"
#include "model/experts/router.h"

namespace shardtune::model {
namespace {

// About as large as a dense layer of the same width, since gather buffers fit the largest unit. A checkpoint does not
// depend on it, but the order of some sums does.
int64_t most_group_elements(int64_t hidden) {
  return std::clamp<int64_t>(16 * hidden * hidden, int64_t{1} << 20, int64_t{1} << 26);
}

}  // namespace

void add_mixture(const MixtureSettings& settings, Config& config) {
  using enum SideValue::Kind;
  const MixtureSides sides{.input = SideValue::make(kDifferentiable, config.hidden),
                           .chosen = SideValue::make(kOnHost, settings.chosen, Buffer::Type::kInt32),
                           .weights = SideValue::make(kDifferentiable, settings.chosen, Buffer::Type::kFp32),
                           .raised = SideValue::make(kSaved, settings.chosen * settings.up.outputs()),
                           .sum = settings.sum};
  config.layers.back().blocks.push_back(std::make_shared<ExpertInput>(settings, sides));
  config.layers.back().blocks.push_back(std::make_shared<Router>(settings, sides));

  const Name name = config.layers.back().name;
  const int64_t experts = settings.experts();
  const int64_t elements = config.hidden * (settings.up.outputs() + settings.down.inputs());
  const int64_t size =
      ceil_div(experts, ceil_div(experts, std::max<int64_t>(most_group_elements(config.hidden) / elements, 1)));
  for (int64_t first = 0; first < experts; first += size)
    config.layers.push_back(
        {name, {std::make_shared<ExpertGroup>(settings, sides, first, std::min(size, experts - first))}});
  config.routed_share = static_cast<double>(settings.chosen) / static_cast<double>(experts);
}

}  // namespace shardtune::model
