#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "recipe/schema.h"
#include "recipe/yaml_tree.h"

namespace shardtune::recipe {

// A key's value as the user wrote it. Only the key's type gives it a meaning, so that a column named 007 or a path
// with a colon stays what it is, and a recipe and an override always agree.
struct Assignment {
  const Key* key = nullptr;
  std::string place;               // "recipe.yaml, line 3" or "override 'seed=1'"
  std::vector<std::string> texts;  // One, unless it is a list.
  bool is_list = false;
  bool is_override = false;
};

// Who takes the keys of a file that are not in the schema.
struct OtherKeys {
  bool (*claims)(std::string_view name) = nullptr;
  std::function<void(const std::string& name, const YamlNode& value)> take;
};

// These throw InputError for bad syntax and unknown keys.
std::vector<Assignment> read_assignments(const YamlTree& tree, const OtherKeys& others = {});
Assignment parse_override(std::string_view text);
std::pair<std::string, std::string> split_override(std::string_view text);

// Applies them in turn to `start`, or else to the defaults. Throws InputError for a bad value.
Recipe apply_assignments(std::span<const Assignment> assignments, const std::optional<Recipe>& start = {});

// For a run of all weights. `apply_assignments` leaves this to its caller if `model` is a folder but no whole model.
void warn_of_idle_lora_keys(const model::LoraOptions& lora);

}  // namespace shardtune::recipe
