#pragma once

#include <string>
#include <vector>

namespace shardtune::recipe::foreign {

// What became of a key. Where it has several fates, the latest here counts.
enum class Fate {
  kUnknown,  // Its own tool ignores it too.
  kNoEffect,
  kHonoured,
  kDiffers,
  kRefused,
  kOverridden,
};

struct Finding {
  std::string key;
  std::string value;
  std::string place;
  Fate fate = Fate::kUnknown;
  std::string note;
};

// Every key of a recipe that is another tool's, in the order in which they were given.
struct Report {
  std::vector<std::string> warnings() const;  // For the keys that differ or are unknown.
  std::string summary() const;                // The count of each fate, and the keys that have no effect.
  std::string as_comments() const;            // All of it, in YAML comments.

  std::string tool;  // Empty for a native recipe, which may still have some foreign keys.
  std::vector<Finding> findings;
};

}  // namespace shardtune::recipe::foreign
