#include "recipe/foreign/stored_warmup.h"

#include <cmath>

#include "recipe/setting.h"

namespace shardtune::recipe::foreign {

Recipe with_stored_warmup(Recipe request, const std::map<std::string, std::string>& settings, int64_t steps) {
  const auto stored = [&](const char* key) {
    return settings.contains(key) ? number_within(settings.at(key), {}).value_or(0) : 0;
  };
  optim::OptimizerOptions& optimizer = request.optimizer;
  const double ratio = optimizer.warmup_ratio;
  if (ratio == 0 || stored("optimizer.warmup_ratio") > 0) return request;

  // Steps were rounded up, and epochs to six digits.
  const double warmup_steps = stored("optimizer.warmup_steps");
  const double warmup_epochs = stored("optimizer.warmup_epochs");
  const bool is_same = warmup_epochs > 0
                           ? std::abs(ratio * stored("train.epochs") - warmup_epochs) <= 1e-5 * warmup_epochs
                           : std::ceil(ratio * static_cast<double>(steps) - 1e-6) == warmup_steps;
  if (optimizer.warmup_steps > 0 || optimizer.warmup_epochs > 0) {
    optimizer.warmup_ratio = 0;  // Those win over it.
  } else if (is_same) {
    optimizer.warmup_ratio = 0;
    optimizer.warmup_steps = static_cast<int64_t>(warmup_steps);
    optimizer.warmup_epochs = warmup_epochs;
  }
  return request;
}

}  // namespace shardtune::recipe::foreign
