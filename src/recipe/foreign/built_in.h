#pragma once

#include <optional>
#include <string>
#include <string_view>

// Configs in torchtune's format, under its names, such as llama2/7B_full.
namespace shardtune::recipe::foreign {

std::optional<std::string> built_in_config(std::string_view name);

// A line for each, with its recipe.
std::string list_built_in_configs();

// The built-in name that `name` was most likely meant to be.
std::string nearest_built_in_config(std::string_view name);

}  // namespace shardtune::recipe::foreign
