#include "recipe/foreign/settings.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "recipe/list_text.h"

namespace shardtune::recipe::foreign {
namespace {

using Kind = YamlNode::Kind;

std::string joined(const std::string& path, const std::string& name) { return path.empty() ? name : path + "." + name; }

Entry child_of(const Entry& parent, const std::string& name) {
  return {.path = joined(parent.path, name), .place = parent.place, .is_override = parent.is_override};
}

struct YamlReader {
  void read(Entry at, const YamlNode& node) const {
    if (node.kind == Kind::kMap) return read_map(at, node);
    at.is_list = node.kind == Kind::kList;
    if (std::ranges::any_of(node.children, [](const YamlNode* item) { return item->kind != Kind::kScalar; })) {
      settings.erase(at.path);
      for (int i = 0; const YamlNode* item : node.children) read(child_of(at, std::to_string(i++)), *item);
      return;
    }
    if (node.kind == Kind::kScalar) at.texts = {node.text};
    for (const YamlNode* item : node.children) at.texts.push_back(item->text);
    settings.put(std::move(at));
  }

  void read_map(const Entry& at, const YamlNode& map) const {
    // The maps that `<<` merges come first, so that the map's own keys replace theirs. Of several, the first wins.
    for (size_t i = 0; i + 1 < map.children.size(); i += 2) {
      if (map.children[i]->text != "<<") continue;
      const YamlNode& merged = *map.children[i + 1];
      std::vector<const YamlNode*> maps = merged.kind == Kind::kList ? merged.children : std::vector{&merged};
      std::ranges::reverse(maps);
      for (const YamlNode* other : maps) {
        if (other->kind != Kind::kMap) throw InputError("{}: << merges only maps", tree.place(map.children[i]->line));
        read_map(at, *other);
      }
    }
    std::map<std::string, int> lines;
    for (size_t i = 0; i + 1 < map.children.size(); i += 2) {
      const YamlNode& label = *map.children[i];
      Entry child = child_of(at, label.text);
      child.place = tree.place(label.line);
      if (label.text.empty()) throw InputError("{}: a key must be a name, as in `seed: 0`", child.place);
      if (const auto [first, is_new] = lines.emplace(label.text, label.line); !is_new) {
        throw InputError("{}: {} is already given on line {}; keep one of the two", child.place, child.path,
                         first->second);
      }
      if (label.text != "<<") read(std::move(child), *map.children[i + 1]);
    }
  }

  Settings& settings;
  const YamlTree& tree;
};

std::string text_of(const Json& json) { return json.is_string() ? json.get<std::string>() : json.dump(); }

}  // namespace

std::string Entry::text() const {
  if (is_list) return list_text(texts);
  return texts.empty() ? "null" : texts.front();
}

void Settings::add(const std::string& path, const YamlTree& tree, const YamlNode& node, bool is_override) {
  YamlReader{*this, tree}.read({.path = path, .place = tree.place(node.line), .is_override = is_override}, node);
}

void Settings::add(const Entry& at, const Json& json) {
  if (json.is_object() || (json.is_array() && std::ranges::any_of(json, &Json::is_structured))) {
    for (const auto& [name, value] : json.items()) add(child_of(at, name), value);
    return;
  }
  Entry entry{.path = at.path, .place = at.place, .is_list = json.is_array(), .is_override = at.is_override};
  // A scalar iterates as itself, and null as nothing.
  for (const Json& item : json) entry.texts.push_back(text_of(item));
  put(std::move(entry));
}

void Settings::add_override(const std::string& path, std::string_view value, const std::string& place) {
  if (value.find_first_of("[{'\"") == 0) {
    const YamlTree tree(value, place);
    return add(path, tree, tree.root(), /*is_override=*/true);
  }
  const bool is_null = value.empty() || value == "null" || value == "None" || value == "~";
  Entry entry{.path = path, .place = place, .is_override = true};
  if (!is_null) entry.texts.emplace_back(value);
  put(std::move(entry));
}

void Settings::put(Entry entry) {
  bytes_ += std::ssize(entry.path);
  for (const std::string& text : entry.texts) bytes_ += std::ssize(text) + 1;
  entry.order = puts_++;
  if (puts_ > kMostValues || bytes_ > kMostBytes) refuse_size(entry.place);
  erase(entry.path);
  // A section that was null gets keys.
  for (size_t dot = entry.path.find('.'); dot != std::string::npos; dot = entry.path.find('.', dot + 1)) {
    const auto above = entries_.find(entry.path.substr(0, dot));
    if (above != entries_.end() && above->second.texts.empty()) entries_.erase(above);
  }
  std::string path = entry.path;
  entries_.emplace(std::move(path), std::move(entry));
}

void Settings::erase(const std::string& path) {
  entries_.erase(path);
  entries_.erase(entries_.lower_bound(path + '.'), entries_.lower_bound(path + char{'.' + 1}));
}

Entry* Settings::find(const std::string& path) {
  const auto found = entries_.find(path);
  return found == entries_.end() ? nullptr : &found->second;
}

std::vector<Entry*> Settings::under(const std::string& path) {
  const std::string prefix = joined(path, "");
  std::vector<Entry*> found;
  for (auto at = entries_.lower_bound(prefix); at != entries_.end() && at->first.starts_with(prefix); ++at) {
    found.push_back(&at->second);
  }
  return found;
}

}  // namespace shardtune::recipe::foreign
