#pragma once

#include <optional>

#include "plan/engine.h"

namespace shardtune::planning {

// The prefixes that are worth computing once on the device.
step::Sharing worthwhile_sharing(bool on_gpu);

// What train.share_prefixes allows, `given` so, for texts of up to `longest_text` tokens. `second` may be null. Throws
// InputError if it is true and sharing would change the result.
bool may_share_prefixes(std::optional<bool> given, const model::Architecture& model, const SecondModel* second,
                        int64_t longest_text, bool balances_experts);

// Has the engine share those prefixes.
void share_prefixes(EngineOptions& options);

}  // namespace shardtune::planning
