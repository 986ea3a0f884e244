#pragma once

#include <map>
#include <string>

#include "base/json_fwd.h"
#include "recipe/recipe.h"
#include "studio/program.h"
#include "studio/workspace.h"

// A recipe as the API has it: values by key, written as in overrides.
namespace shardtune::studio {

using Settings = std::map<std::string, std::string>;

// Throws Refusal for a value that no override could have.
std::string setting_text(const std::string& key, const Json& value);
Settings settings_in(const Json& body);

// In the order of the schema.
Words overrides_of(const Settings& settings);

// What is wrong with each key that is unknown, has a bad value or names a path that the workspace does not hold.
std::map<std::string, Refusal> faults_in(const Settings& settings, const Workspace& workspace);

// Throws the first such fault.
recipe::Recipe checked_recipe(const Settings& settings, const Workspace& workspace);

// A verb's error opens with its place. This is that key, or else the first of `settings` that the message names, by
// itself or by its path, or else empty.
std::string key_at_fault(std::string_view message, const Settings& settings);

Settings without_defaults(const recipe::Recipe& recipe);

// A run's resolved settings without the defaults, its output, and what was chosen to suit its machine.
Settings for_a_copy(const Settings& resolved);

Json describe_schema();

}  // namespace shardtune::studio
