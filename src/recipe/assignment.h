#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"
#include "recipe/schema.h"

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

// Both throw InputError for bad syntax and unknown keys.
std::vector<Assignment> read_assignments(const fs::path& yaml_file);
Assignment parse_override(std::string_view text);

}  // namespace shardtune::recipe
