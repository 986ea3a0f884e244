#pragma once

#include <deque>
#include <string>
#include <vector>

#include "base/file.h"

namespace shardtune::recipe {

struct YamlNode {
  enum class Kind { kNull, kScalar, kList, kMap };

  Kind kind = Kind::kNull;
  int line = 1;
  std::string text;
  // A map's keys and values alternate, and repeated keys are all there. An alias can make a node its own child.
  std::vector<const YamlNode*> children;
};

// The one document of a YAML file, with its scalars as they are written.
class YamlTree {
 public:
  // Throws InputError, with the line.
  explicit YamlTree(const fs::path& file);
  YamlTree(const YamlTree&) = delete;
  YamlTree& operator=(const YamlTree&) = delete;

  const YamlNode& root() const { return nodes_.front(); }  // kNull for an empty file.

 private:
  std::deque<YamlNode> nodes_;
};

// "recipe.yaml, line 3"
std::string place_in(const fs::path& file, int line);

}  // namespace shardtune::recipe
