#pragma once

#include <string_view>

namespace shardtune::studio {

// What the form calls a recipe key, and where the manual explains it.
struct KeyLabel {
  std::string_view key;
  std::string_view label;
  std::string_view manual;  // A page of docs/ and a heading's anchor, as in "adapters#qlora".
};

// Null for a key that has none.
const KeyLabel* label_of(std::string_view key);

}  // namespace shardtune::studio
