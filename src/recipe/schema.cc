#include "recipe/schema.h"

#include <algorithm>

namespace shardtune::recipe {

std::string_view Key::section() const {
  const size_t dot = name.find('.');
  return std::string_view(name).substr(0, dot == std::string::npos ? 0 : dot);
}

std::string_view Key::leaf() const { return std::string_view(name).substr(name.rfind('.') + 1); }

const Key* find_key(std::string_view name) {
  const auto found = std::ranges::find(keys(), name, &Key::name);
  return found == keys().end() ? nullptr : &*found;
}

bool is_section(std::string_view name) {
  return !name.empty() && std::ranges::any_of(keys(), [&](const Key& key) { return key.section() == name; });
}

}  // namespace shardtune::recipe
