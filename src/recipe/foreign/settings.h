#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_fwd.h"
#include "recipe/yaml_tree.h"

namespace shardtune::recipe::foreign {

// One value of another tool's recipe, as it is written.
struct Entry {
  std::string text() const;  // As an override would give it.

  std::string path;                // As in an override. The maps in a list are numbered: "dataset.0.split".
  std::string place;               // "cfg.yaml, line 3" or "override 'epochs=2'"
  std::vector<std::string> texts;  // None for null, and one for a scalar.
  bool is_list = false;
  bool is_override = false;
  bool is_referred_to = false;
  int64_t order = 0;
};

// Another tool's recipe with its nesting flattened, so that each value can be accounted for. What adds to it throws
// InputError once it passes kMostValues or kMostBytes.
class Settings {
 public:
  // Each merges a tree in at `path`, replacing the values that it has too.
  void add(const std::string& path, const YamlTree& tree, const YamlNode& node, bool is_override = false);
  void add(const Entry& at, const Json& json);
  void add_override(const std::string& path, std::string_view value, const std::string& place);

  // Replaces whatever is at or under its path.
  void put(Entry entry);
  void erase(const std::string& path);

  Entry* find(const std::string& path);
  std::vector<Entry*> under(const std::string& path);  // In the order of their paths. "" gives all.

 private:
  std::map<std::string, Entry> entries_;
  int64_t puts_ = 0;
  int64_t bytes_ = 0;
};

}  // namespace shardtune::recipe::foreign
