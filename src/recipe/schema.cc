#include "recipe/schema.h"

#include <algorithm>

#include "base/spelling.h"

namespace shardtune::recipe {
namespace {

std::string_view leaf_of(std::string_view name) { return name.substr(name.rfind('.') + 1); }

}  // namespace

std::string_view Key::section() const {
  const size_t dot = name.find('.');
  return std::string_view(name).substr(0, dot == std::string::npos ? 0 : dot);
}

std::string_view Key::leaf() const { return leaf_of(name); }

const Key* find_key(std::string_view name) {
  const auto found = std::ranges::find(keys(), name, &Key::name);
  return found == keys().end() ? nullptr : &*found;
}

bool is_section(std::string_view name) {
  return !name.empty() && std::ranges::any_of(keys(), [&](const Key& key) { return key.section() == name; });
}

const Key& nearest_key(std::string_view name) {
  constexpr size_t kLongestCompared = 100;
  name = name.substr(0, kLongestCompared);
  // A key counts with and without its section. One that is spelt right but in the wrong section wins outright.
  std::vector<std::string> spellings;
  std::vector<const Key*> owners;
  for (const bool exact_leaf_only : {true, false}) {
    for (const Key& key : keys()) {
      std::vector<std::string> leaves = key.known_as;
      leaves.emplace(leaves.begin(), key.leaf());
      for (const std::string& leaf : leaves) {
        if (exact_leaf_only && leaf != leaf_of(name)) continue;
        spellings.insert(spellings.end(), {key.name.substr(0, key.name.size() - key.leaf().size()) + leaf, leaf});
        owners.insert(owners.end(), {&key, &key});
      }
    }
    if (!spellings.empty()) break;
  }
  return *owners[std::ranges::find(spellings, nearest_word(name, spellings)) - spellings.begin()];
}

}  // namespace shardtune::recipe
