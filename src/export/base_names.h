#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "export/stored_tensor.h"
#include "model/config.h"

namespace shardtune::exporting {

// Models of several kinds of input keep the language model's settings apart.
template <typename Config>
Config& text_settings(Config& config) {
  // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): `Config` is never deduced as const for a temporary.
  return config.contains("text_config") && config["text_config"].is_object() ? config["text_config"] : config;
}

// Where a base's files have a stack of experts: in one tensor [experts, rows, columns], or in matrices that would lie
// end to end in that.
struct StoredStack {
  bool is_fused() const { return modules == 0; }

  std::vector<std::string> names;
  int64_t experts = 0;
  int64_t modules = 0;  // Matrices for each expert: two if the gate is apart from the up projection.
};

// Where a fused stack has the weight of one expert's own module.
struct PlaceInStack {
  StoredStack stack;
  std::string parameter;  // The stack's name in the model, as in gate_up_proj.
  int64_t expert = 0;
  int64_t module = 0;
  int64_t modules = 1;
};

// Finds a base's tensors by the names that a loaded model has for them, which are those in an adapter. transformers
// renames tensors as it loads them, and differently with each class and version.
class BaseNames {
 public:
  // `tensors` must outlive it.
  BaseNames(Json config, const StoredTensors& tensors);

  std::optional<std::string> find(const std::string& name) const;
  std::optional<StoredStack> find_stack(const std::string& name) const;
  std::optional<PlaceInStack> find_in_stack(const std::string& expert_module) const;

  // Whether the files have this tensor of this layer, but the loaded model does not: it predicts a second token, say.
  bool is_left_unloaded(const std::string& stored_name, int64_t layer) const;

  // Both are null unless shardtune can train the model.
  const model::Config* model() const;
  const model::Module* stack_module(const std::string& parameter) const;

  const std::string& model_type() const { return model_type_; }

 private:
  // What an expert's own modules are called, for a stack of this name.
  struct Apart {
    std::string parameter;
    std::vector<std::string> modules;
  };
  struct Known {
    std::optional<model::Config> model;
    model::Config backwards;  // Has only the model's renamings, from the files' names to the loaded ones.
    std::vector<model::Module> stacks;
    std::vector<Apart> apart;
  };

  // Made when first needed, since looking for a family that is not there loads libtorch.
  const Known& known() const;
  std::optional<std::string> find_by_habit(const std::string& name) const;

  Json config_;
  const StoredTensors& tensors_;
  std::string model_type_;
  std::vector<std::string> starts_;
  mutable std::optional<Known> known_;
};

}  // namespace shardtune::exporting
