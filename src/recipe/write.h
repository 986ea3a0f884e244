#pragma once

#include <string>

#include "recipe/schema.h"

namespace shardtune::recipe {

// The key's default as a recipe would give it. Empty if it has none.
std::string default_text(const Key& key);

}  // namespace shardtune::recipe
