#pragma once

#include <optional>
#include <vector>

#include "base/json_fwd.h"
#include "export/tensor_plan.h"

namespace shardtune::exporting {

struct MergePlan {
  std::vector<TensorPlan> tensors;  // Each in the type of the base's.
  std::optional<int64_t> new_vocabulary;
};

// Decides from the files' headers how each tensor is made, and changes the base's `config` to match.
// Throws InputError, naming the tensor or key, for anything that would not give the model that was trained.
MergePlan plan_merge(Source base, const Source& adapter, Json& config);

}  // namespace shardtune::exporting
