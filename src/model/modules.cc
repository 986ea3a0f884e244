#include "model/modules.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/spelling.h"
#include "unit/name_pattern.h"

namespace shardtune::model {
namespace {

// For a message: a layer, the parts of one, and each kind of module, as in layers.0, self_attn, mlp, q_proj.
std::vector<std::string> example_names(const Config& config) {
  const Layer& layer = config.layers.back();
  const std::string list_of_layers = layer.name.path.substr(0, layer.name.path.rfind('.'));
  std::vector<std::string> names = {last_part(list_of_layers) + ".0"};
  const auto add = [&](const std::string& name) {
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  };
  for (const Module& module : config.layer_modules()) {
    if (!module.is_linear() || !module.name.path.starts_with(layer.name.path + ".")) continue;
    const std::string own = module.name.path.substr(layer.name.path.size() + 1);
    add(own.substr(0, own.find('.')));
  }
  for (const std::string& path : module_paths(config)) add(last_part(path));
  return names;
}

}  // namespace

std::vector<std::string> module_paths(const Config& config) {
  std::vector<std::string> paths = {config.embedding_module()};
  for (const Module& module : config.layer_modules()) paths.push_back(module.name.path);
  paths.push_back(config.final_norm.name.path);
  paths.emplace_back(config.head.outputs > 0 ? kScoreModule : kHeadModule);
  return paths;
}

bool ends_as(const std::string& path, const std::string& name) {
  return ("." + path + ".").find("." + name + ".") != name.npos;
}

bool matches_pattern(const std::string& path, const std::string& pattern) {
  return unit::name_matches(path + ".weight", pattern) || unit::name_matches(path, pattern);
}

std::vector<std::string> choose_modules(const Config& config, const std::vector<std::string>& names,
                                        bool (*rule)(const std::string&, const std::string&), std::string_view key) {
  if (names.empty()) return {};
  std::vector<std::string> paths = module_paths(config);
  for (const std::string& name : names) {
    if (!name.empty() && std::ranges::any_of(paths, [&](const std::string& path) { return rule(path, name); }))
      continue;
    const std::vector<std::string> known = example_names(config);
    throw InputError("{}: \"{}\" matches no module of this model's {} layers (the nearest is {}); use names such as {}",
                     key, name, config.depth, nearest_word(name, known), fmt::join(known, ", "));
  }
  std::erase_if(paths, [&](const std::string& path) {
    return std::ranges::none_of(names, [&](const std::string& name) { return rule(path, name); });
  });
  return paths;
}

}  // namespace shardtune::model
