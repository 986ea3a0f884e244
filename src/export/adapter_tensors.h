#pragma once

#include <map>
#include <optional>
#include <string>

#include "export/base_names.h"
#include "export/peft_config.h"
#include "export/stored_tensor.h"

namespace shardtune::exporting {

// What an adapter holds for one tensor of its base.
struct Changes {
  std::string module;         // Its path as PEFT knows it, which the base's files may spell otherwise.
  bool is_parameter = false;  // Reached through `target_parameters`, and then `module` is the path of the tensor.

  StoredTensor frozen;  // The base's own tensor, saved because it was resized or trained in place.
  StoredTensor whole;   // A trained copy, from `modules_to_save`.
  StoredTensor a;
  StoredTensor b;
  std::optional<bool> transposed;  // Whether the tensor is [inputs, outputs], if its kind tells.
  StoredTensor magnitude;
  StoredTensor bias_of_b;
  StoredTensor token_rows;
};

using ChangesByTensor = std::map<std::string, Changes>;

// What it holds for a stack of experts: tensors for all of them together, or else modules for each.
struct StackChanges {
  StoredStack stored;
  std::string parameter;  // The stack's name in the model, as in gate_up_proj.
  Changes joint;
  std::map<int64_t, Changes> apart;  // By expert * modules + module. Only where the base's stack is fused.
  int64_t modules = 0;
};

struct AdapterChanges {
  ChangesByTensor tensors;
  std::map<std::string, StackChanges> stacks;  // By the first of their tensors.
};

// Finds the base's tensor for each of the adapter's, by their names. Throws InputError for one that has none, and if
// the config calls for tensors that the adapter lacks.
AdapterChanges match_tensors(const Source& adapter, const PeftConfig& config, const Source& base,
                             const BaseNames& names);

}  // namespace shardtune::exporting
