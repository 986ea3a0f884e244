#pragma once

#include <string>

#include "recipe/schema.h"

namespace shardtune::recipe {

// The key's default as a recipe would give it. Empty if it has none.
std::string default_text(const Key& key);

// With its line breaks and other control characters as escapes, so that it fits in a YAML comment.
std::string on_one_line(std::string_view text);

}  // namespace shardtune::recipe
