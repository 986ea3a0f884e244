#include "recipe/assignment.h"

#include <map>

#include "base/error.h"
#include "recipe/list_text.h"
#include "recipe/mix_entry.h"
#include "recipe/setting.h"

namespace shardtune::recipe {
namespace {

std::string keys_of(std::string_view section) {
  std::string names;
  for (const Key& key : keys()) {
    if (key.section() == section) names += fmt::format("{}{}", names.empty() ? "" : ", ", key.name);
  }
  return names;
}

std::string advice_for_unknown(std::string_view name) {
  const Key* const key = likely_key(name);
  return key != nullptr ? "the nearest valid key is " + key->name : "`shardtune train --help-all` lists the keys";
}

const Key& key_named(std::string_view name, std::string_view place) {
  if (const Key* key = find_key(name)) return *key;
  if (!is_section(name)) throw InputError("{}: unknown key '{}'; {}", place, name, advice_for_unknown(name));
  const Key* const namesake = likely_key(name);
  const bool is_elsewhere = namesake != nullptr && namesake->leaf() == name;
  throw InputError("{}: {} is a section and takes no value itself; set {}one of its keys: {}", place, name,
                   is_elsewhere ? namesake->name + ", or " : "", keys_of(name));
}

Assignment assignment_of(const Key& key, const YamlNode& value, const std::string& place, const YamlTree& tree) {
  Assignment assignment{.key = &key, .place = place, .is_list = value.kind == YamlNode::Kind::kList};
  for (const YamlNode* item : assignment.is_list ? value.children : std::vector{&value}) {
    if (key.takes_mix && item->kind == YamlNode::Kind::kMap) {
      assignment.texts.push_back(mix_entry_text(*item, tree.place(item->line)));
      continue;
    }
    if (item->kind == YamlNode::Kind::kMap || item->kind == YamlNode::Kind::kList)
      throw InputError("{}: {} has keys or lists inside it, but must be {}", place, key.name, accepted_values(key));
    assignment.texts.push_back(item->text);
  }
  return assignment;
}

// A brace may also be part of a file's name.
bool has_maps(std::string_view value) {
  const size_t brace = value.find('{');
  return (value.starts_with('[') || brace == 0) && brace != std::string_view::npos &&
         value.find(':', brace) != std::string_view::npos;
}

class FileReader {
 public:
  FileReader(const YamlTree& tree, const OtherKeys& others) : tree_(tree), others_(others) {}

  std::vector<Assignment> read() {
    const YamlNode& root = tree_.root();
    if (root.kind == YamlNode::Kind::kMap) {
      read_map(root, "");
    } else if (root.kind != YamlNode::Kind::kNull) {
      throw InputError("{}: this is not a recipe, which has lines of `key: value` with a space after the colon",
                       place_of(root));
    }
    return std::move(assignments_);
  }

 private:
  std::string place_of(const YamlNode& node) const { return tree_.place(node.line); }

  bool is_other(const std::string& name) const { return others_.claims != nullptr && others_.claims(name); }

  bool holds_other(const YamlNode& node, const std::string& name) const {
    for (size_t i = 0; node.kind == YamlNode::Kind::kMap && i + 1 < node.children.size(); i += 2) {
      const std::string inner = name + "." + node.children[i]->text;
      if (is_other(inner) || holds_other(*node.children[i + 1], inner)) return true;
    }
    return false;
  }

  void read_map(const YamlNode& map, const std::string& prefix) {
    for (size_t i = 0; i + 1 < map.children.size(); i += 2) {
      const YamlNode& label = *map.children[i];
      const YamlNode& value = *map.children[i + 1];
      const std::string place = place_of(label);
      if (label.kind != YamlNode::Kind::kScalar) throw InputError("{}: a key must be a name, as in `seed: 0`", place);
      const std::string name = prefix + label.text;
      if (const auto [first, is_new] = lines_.emplace(name, label.line); !is_new) {
        throw InputError("{}: {} is already given on line {}; keep one of the two", place, name, first->second);
      }
      const bool is_map = value.kind == YamlNode::Kind::kMap;
      if (is_other(name)) {
        others_.take(name, value);
      } else if ((is_section(name) && (is_map || value.kind == YamlNode::Kind::kNull)) || holds_other(value, name)) {
        read_map(value, name + ".");
      } else if (is_map && !value.children.empty() && find_key(name) == nullptr) {
        // With its first key, a misspelt section gets a whole key as the suggestion.
        const std::string inner = name + "." + value.children[0]->text;
        throw InputError("{}: unknown section '{}'; {}", place, name, advice_for_unknown(inner));
      } else {
        assignments_.push_back(assignment_of(key_named(name, place), value, place, tree_));
      }
    }
  }

  const YamlTree& tree_;
  const OtherKeys& others_;
  std::map<std::string, int> lines_;
  std::vector<Assignment> assignments_;
};

}  // namespace

std::vector<Assignment> read_assignments(const YamlTree& tree, const OtherKeys& others) {
  return FileReader(tree, others).read();
}

std::pair<std::string, std::string> split_override(std::string_view text) {
  const size_t equals = text.find('=');
  if (equals == 0 || equals == std::string_view::npos) {
    throw InputError("override '{}': expected key=value, with no space around the =, as in train.epochs=3", text);
  }
  return {std::string(text.substr(0, equals)), std::string(text.substr(equals + 1))};
}

Assignment parse_override(std::string_view text) {
  const std::string place = fmt::format("override '{}'", text);
  const auto [name, value] = split_override(text);
  const Key& key = key_named(name, place);
  if (key.takes_mix && has_maps(value)) {
    const YamlTree tree(value, place);
    Assignment assignment = assignment_of(key, tree.root(), place, tree);
    assignment.is_override = true;
    return assignment;
  }
  const bool takes_list =
      key.type == Type::kNames || key.type == Type::kNumberPair || key.type == Type::kNumbers || key.takes_several;
  const bool is_list = takes_list && value.starts_with('[') && value.ends_with(']');
  return {.key = &key,
          .place = place,
          .texts = is_list ? split_list(value.substr(1, value.size() - 2), key.takes_several)
                           : std::vector{std::string(value)},
          .is_list = is_list,
          .is_override = true};
}

}  // namespace shardtune::recipe
