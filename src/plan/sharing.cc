#include "plan/sharing.h"

#include "model/prefix_sharing.h"

namespace shardtune::planning {

// On a CPU a branch costs next to nothing. On a GPU the first adds launches to every layer.
step::Sharing worthwhile_sharing(bool on_gpu) {
  if (on_gpu) return {.least_rows = 32, .least_saving = 0.1};
  return {.least_rows = 4, .least_saving = 0.01};
}

bool may_share_prefixes(std::optional<bool> given, const model::Architecture& model, const SecondModel* second,
                        int64_t longest_text, bool balances_experts) {
  if (!given.value_or(true)) return false;
  std::optional<std::string> obstacle = model::why_no_shared_prefixes(model, longest_text, balances_experts);
  if (!obstacle && second != nullptr)
    obstacle = model::why_no_shared_prefixes(second->architecture, longest_text, /*balances_experts=*/false);
  if (obstacle && given.has_value())
    throw InputError("train.share_prefixes=true would change the result, since {}; set it to auto", *obstacle);
  return !obstacle;
}

void share_prefixes(EngineOptions& options) {
  options.sharing = worthwhile_sharing(options.store.on_gpu);
  options.decoder.shares_prefixes = true;
}

}  // namespace shardtune::planning
