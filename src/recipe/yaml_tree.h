#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "base/file.h"

namespace shardtune::recipe {

// Limits on a recipe, with its aliases and references written out. Real ones have about 250 values in 4 KB.
inline constexpr int64_t kMostBytes = 1 << 20;
inline constexpr int64_t kMostValues = 20'000;
inline constexpr int kDeepest = 32;

[[noreturn]] void refuse_size(const std::string& place);

struct YamlNode {
  enum class Kind { kNull, kScalar, kList, kMap };

  Kind kind = Kind::kNull;
  int line = 1;
  std::string text;
  // A map's keys and values alternate, and repeated keys are all there.
  std::vector<const YamlNode*> children;
};

// The one document of a YAML file, with its scalars as they are written.
class YamlTree {
 public:
  // Throws InputError, with the line.
  explicit YamlTree(const fs::path& file);
  YamlTree(std::string_view contents, std::string origin);
  YamlTree(const YamlTree&) = delete;
  YamlTree& operator=(const YamlTree&) = delete;

  const YamlNode& root() const { return nodes_.front(); }  // kNull for an empty file.

  // "recipe.yaml, line 3"
  std::string place(int line) const;

 private:
  std::string checked_text(std::string_view contents) const;

  std::string origin_;
  std::deque<YamlNode> nodes_;
};

}  // namespace shardtune::recipe
