#include "model/adapter_targets.h"

#include <fmt/ranges.h>

#include <algorithm>

#include "base/spelling.h"
#include "model/adapter.h"
#include "model/modules.h"

namespace shardtune::model {
namespace {

std::vector<Module> linear_modules(const Config& config) {
  std::vector<Module> modules = config.layer_modules();
  std::erase_if(modules, [](const Module& module) { return !module.is_linear(); });
  return modules;
}

// PEFT's rule: the whole path, or its end from after a dot.
bool path_ends_in(const std::string& path, const std::string& target) { return ("." + path).ends_with("." + target); }

bool is_parameter_to_peft(const Module& module) { return module.holder != Module::Holder::kModule; }

// A stack also goes by the names of a dense MLP's modules, and by those of an expert's own.
bool is_named_by(const Module& module, const std::string& target) {
  if (path_ends_in(module.name.path, target)) return true;
  if (is_parameter_to_peft(module) && path_ends_in(module.weight_name(), target)) return true;
  const bool is_gate_up = module.is_stack() && last_part(module.name.path) == kGateUpStack;
  return (is_gate_up && (target == "gate_proj" || target == "up_proj")) ||
         std::ranges::count(module.stored_apart, target) > 0;
}

[[noreturn]] void refuse_target(const std::vector<Module>& modules, const std::string& target) {
  std::vector<std::string> names;
  for (const Module& module : modules) {
    if (std::ranges::count(names, last_part(module.name.path)) == 0) names.push_back(last_part(module.name.path));
  }
  throw InputError("lora.targets: \"{}\" matches no module that can be adapted (the nearest is {}); choose from {}",
                   target, nearest_word(target, names), fmt::join(names, ", "));
}

// As in q_proj. Where there are experts it is self_attn.q_proj, as PEFT takes a bare gate_proj to mean theirs.
std::string short_target(const Config& config, const std::string& path) {
  const std::string parent = last_part(path.substr(0, path.rfind('.')));
  const bool is_in_layer_itself = std::isdigit(parent.front()) != 0 || path.rfind('.') == config.root().size();
  return config.has_experts() && !is_in_layer_itself ? parent + "." + last_part(path) : last_part(path);
}

}  // namespace

std::set<std::string> choose_targets(const Config& config, const std::vector<std::string>& targets, bool dora) {
  const std::vector<Module> modules = linear_modules(config);
  const auto can_adapt = [&](const Module& module) { return !dora || !is_parameter_to_peft(module); };
  std::set<std::string> paths;
  for (const Module& module : modules) {
    if (targets.empty() && module.is_usual_target && module.takes_adapter && can_adapt(module))
      paths.insert(module.name.path);
  }
  for (const std::string& target : targets) {
    bool is_matched = false;
    for (const Module& module : modules) {
      if (!is_named_by(module, target)) continue;
      if (!module.takes_adapter)
        throw InputError("lora.targets: \"{}\" reaches {}, for which PEFT loads no adapter; leave that target out",
                         target, module.name.path);
      if (!can_adapt(module)) {
        throw InputError(
            "lora.targets: \"{}\" reaches {}, for which PEFT has no DoRA; leave out lora.dora, or that target", target,
            module.name.path);
      }
      paths.insert(module.name.path);
      is_matched = true;
    }
    if (!is_matched) refuse_target(modules, target);
  }
  return paths;
}

PeftTargets peft_targets(const Config& config, const std::set<std::string>& paths) {
  const std::vector<Module> modules = linear_modules(config);
  PeftTargets targets;
  std::set<std::string> done;
  for (const Module& first : modules) {
    const std::string name = short_target(config, first.name.path);
    if (!done.insert(name).second) continue;
    std::vector<std::string> listed;
    bool has_all = true;
    for (const Module& module : modules) {
      if (!path_ends_in(module.name.path, name)) continue;
      paths.contains(module.name.path) ? listed.push_back(module.name.path) : void(has_all = false);
    }
    // `exclude_modules` does not keep PEFT from a parameter.
    const bool is_short = has_all && !(config.is_wrapped() && is_parameter_to_peft(first));
    for (const std::string& entry : is_short ? std::vector{name} : listed) {
      const bool has_weight = first.holder == Module::Holder::kOwnClass;
      (is_parameter_to_peft(first) ? targets.parameters : targets.modules)
          .push_back(has_weight ? entry + ".weight" : entry);
    }
  }
  return targets;
}

std::string name_in_adapter(const Config& config, const weights::TensorFiles& file, const std::string& name) {
  for (const std::string& spelling : config.spellings(name.substr(std::string_view(kPeftPrefix).size()))) {
    if (file.find(kPeftPrefix + spelling) != nullptr) return kPeftPrefix + spelling;
  }
  return name;
}

}  // namespace shardtune::model
