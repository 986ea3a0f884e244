#include "export/adapter_tensors.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <set>

#include "base/log.h"
#include "model/modules.h"

namespace shardtune::exporting {
namespace {

constexpr std::string_view kPeftPrefix = "base_model.model.";

// The end of a tensor's name tells what it is, and for which parameter of its module.
struct Role {
  std::string_view suffix;
  std::string_view parameter;
  StoredTensor Changes::* slot;
};
constexpr std::array<Role, 8> kRoles = {{
    {".lora_A.weight", ".weight", &Changes::a},
    {".lora_B.weight", ".weight", &Changes::b},
    {".lora_embedding_A", ".weight", &Changes::a},
    {".lora_embedding_B", ".weight", &Changes::b},
    {".lora_B.bias", ".bias", &Changes::bias_of_b},
    {".lora_magnitude_vector", ".weight", &Changes::magnitude},
    {".lora_magnitude_vector.weight", ".weight", &Changes::magnitude},
    {".token_adapter.trainable_tokens_delta", ".weight", &Changes::token_rows},
}};

struct Meaning {
  std::string module;
  std::string parameter;  // With its dot.
  StoredTensor Changes::* slot;
};

bool erase_part(std::string& name, const std::string& part) {
  const size_t size = name.size();
  for (size_t at = 0; (at = name.find("." + part + ".")) != std::string::npos;) name.erase(at, part.size() + 1);
  return name.size() < size;
}

Meaning meaning_of(std::string name, const PeftConfig& config) {
  for (const Role& role : kRoles) {
    if (!name.ends_with(role.suffix)) continue;
    return {name.substr(0, name.size() - role.suffix.size()), std::string(role.parameter), role.slot};
  }
  // PEFT's wrappers show in the names of the embeddings and biases that it saves besides.
  const bool frozen = erase_part(name, "token_adapter.base_layer") || erase_part(name, "base_layer") ||
                      erase_part(name, "original_module");
  const bool copy = erase_part(name, "modules_to_save.default") || erase_part(name, "modules_to_save");
  const size_t dot = std::min(name.rfind('.'), name.size());
  const std::string module = name.substr(0, dot);
  return {module, name.substr(dot),
          copy || (!frozen && config.saves_whole(module)) ? &Changes::whole : &Changes::frozen};
}

// A name as its numbers and the rest, which is alike in every layer.
struct NumberedName {
  explicit NumberedName(const std::string& name) : parts(absl::StrSplit(name, '.')) {
    for (std::string& part : parts) {
      if (int64_t number = 0; absl::SimpleAtoi(part, &number)) {
        numbers.push_back(number);
        part = "#";
      }
    }
  }

  // With the first of another name's numbers in place of its own.
  std::string like(const NumberedName& other) const {
    std::vector<std::string> result = parts;
    for (size_t next = 0; std::string& part : result) {
      if (part != "#" || next == numbers.size()) continue;
      part = std::to_string((next < other.numbers.size() ? other.numbers : numbers)[next]);
      ++next;
    }
    return fmt::format("{}", fmt::join(result, "."));
  }

  std::vector<std::string> parts;
  std::vector<int64_t> numbers;
};

class Matcher {
 public:
  Matcher(const Source& adapter, const PeftConfig& config, const Source& base, const BaseNames& names)
      : adapter_(adapter), config_(config), base_(base), names_(names) {}

  AdapterChanges match() {
    if (adapter_.tensors.empty()) throw InputError("{} has no tensors; save the adapter again", adapter_.name);
    for (const auto& [name, tensor] : adapter_.tensors) place(name, tensor);
    check_every_parameter_is_covered();
    check_every_layer_is_covered();
    check_saved_modules_are_there();
    warn_of_lost_biases();
    return {std::move(changes_), std::move(stacks_)};
  }

 private:
  void place(const std::string& name, const StoredTensor& tensor) {
    const Meaning meaning = meaning_of(name.substr(name.starts_with(kPeftPrefix) ? kPeftPrefix.size() : 0), config_);
    const bool is_factor = meaning.slot == &Changes::a || meaning.slot == &Changes::b;
    const std::optional<std::string> parameter = is_factor ? parameter_under(meaning.module) : std::nullopt;
    const std::string wanted = parameter.value_or(meaning.module + meaning.parameter);
    const std::optional<std::string> found = names_.find(wanted);
    // A saved stack need not be cut if the files have it in the same form.
    const bool may_be_stack = parameter || (!is_factor && tensor.info.shape.size() == 3 &&
                                            (!found || (meaning.parameter.ends_with("_proj") &&
                                                        base_.tensors.at(*found).info.shape != tensor.info.shape)));
    const auto put = [&](Changes& changes, const std::vector<std::string>& targets) {
      changes.module = parameter.value_or(meaning.module);
      changes.is_parameter = parameter.has_value();
      if (parameter || name.ends_with(".lora_embedding_A")) changes.transposed = !parameter;
      fill(changes.*meaning.slot, tensor, targets.front());
      if (meaning.slot != &Changes::a) return;
      adapted_.insert(targets.begin(), targets.end());
      adapted_kinds_[NumberedName(targets.front()).parts] = {changes.module, changes.is_parameter};
    };
    if (const std::optional<StoredStack> stack = may_be_stack ? names_.find_stack(wanted) : std::nullopt)
      return put(stack_for(*stack, model::last_part(wanted), 0, tensor).joint, stack->names);
    if (found) return put(changes_[*found], {*found});
    if (const std::optional<PlaceInStack> in = names_.find_in_stack(meaning.module);
        in && meaning.parameter == ".weight") {
      StackChanges& stack = stack_for(in->stack, in->parameter, in->modules, tensor);
      return put(stack.apart[in->expert * in->modules + in->module], in->stack.names);
    }
    const bool is_of_stack = is_factor && ("." + meaning.module + ".").find(".experts.") != std::string::npos &&
                             NumberedName(meaning.module).numbers.size() == 1;
    throw InputError(
        "{}: {} would be left unused, as {}", adapter_.name, name,
        is_of_stack ? fmt::format("`target_parameters` names no experts for it that {} has; check that "
                                  "this is the adapter's base model, and its adapter_config.json",
                                  base_.name)
        : meaning.slot == &Changes::bias_of_b
            ? fmt::format("{} has no tensor {}; `lora_bias` can be merged only into layers that have a bias",
                          base_.name, wanted)
            : fmt::format("{} has no tensor {}; check that this is the adapter's base model", base_.name, wanted));
  }

  void fill(StoredTensor& slot, const StoredTensor& tensor, const std::string& target) const {
    if (!weights::float_type(tensor.info.type) && tensor.info.type != base_.tensors.at(target).info.type) {
      throw InputError("{}: {} is stored as {}; save the adapter in F32, BF16 or F16", adapter_.name, tensor.info.name,
                       tensor.info.type);
    }
    if (slot && !same_values(slot, tensor)) {
      throw InputError("{}: {} and {} differ, but both stand for {}; save the adapter again with PEFT", adapter_.name,
                       slot.info.name, tensor.info.name, target);
    }
    slot = tensor;
  }

  StackChanges& stack_for(const StoredStack& stored, const std::string& parameter, int64_t modules,
                          const StoredTensor& tensor) {
    StackChanges& stack =
        stacks_.try_emplace(stored.names.front(), StackChanges{stored, parameter, {}, {}, modules}).first->second;
    if (stack.modules != modules) {
      throw InputError("{}: {} is for experts that the adapter also has in another form; save it again with PEFT",
                       adapter_.name, tensor.info.name);
    }
    return stack;
  }

  // PEFT wraps a module once for each of its parameters that is adapted, in the order in which the module has them, and
  // names the factors after the wrappers alone. So the last parameter's are under the module's own path, those of the
  // one before under path.base_layer, and so on.
  std::optional<std::string> parameter_under(std::string path) {
    constexpr std::string_view kWrapped = ".base_layer";
    size_t depth = 0;
    for (; path.ends_with(kWrapped); ++depth) path.resize(path.size() - kWrapped.size());
    const std::vector<std::string>& parameters = parameters_of(path);
    if (depth >= parameters.size()) return std::nullopt;
    return parameters[parameters.size() - 1 - depth];
  }

  const std::vector<std::string>& parameters_of(const std::string& module) {
    constexpr std::array kOrder = {"gate_up_proj", "gate_up_proj_bias", "up_proj",
                                   "up_proj_bias", "down_proj",         "down_proj_bias"};
    const auto [entry, is_new] = parameters_.try_emplace(module);
    std::vector<std::string>& paths = entry->second;
    if (!is_new) return paths;
    paths = config_.parameters_of(module);
    std::erase_if(paths, [&](const std::string& path) { return !names_.find(path) && !names_.find_stack(path); });
    const auto place_of = [&](const std::string& path) { return std::ranges::find(kOrder, model::last_part(path)); };
    std::ranges::sort(paths, {}, place_of);
    if (paths.size() > 1 && place_of(paths.back()) == kOrder.end()) {
      config_.settings().fail(
          "target_parameters",
          fmt::format("names {}, and nothing tells which factors are whose; merge this adapter with "
                      "PEFT",
                      fmt::join(paths, " and ")));
    }
    return paths;
  }

  [[noreturn]] void refuse_missing(const std::string& module, const char* key) const {
    throw InputError(
        "{} has no lora_A for {}, which {} has and `{}` names; check that this is the adapter's base model, and that "
        "the adapter is whole",
        adapter_.name, module, base_.name, key);
  }

  void check_every_parameter_is_covered() const {
    for (const auto& [module, paths] : parameters_) {
      for (const std::string& path : paths) {
        const std::optional<StoredStack> stack = names_.find_stack(path);
        if (!adapted_.contains(stack ? stack->names.front() : names_.find(path).value_or("")))
          refuse_missing(path, "target_parameters");
      }
    }
  }

  // An adapter for a shallower model of the same width would otherwise fit.
  void check_every_layer_is_covered() const {
    std::string left_alone;
    for (const auto& [name, tensor] : base_.tensors) {
      if (adapted_.contains(name)) continue;
      const NumberedName numbered(name);
      const auto kind = adapted_kinds_.find(numbered.parts);
      if (kind == adapted_kinds_.end() || numbered.numbers.empty()) continue;
      if (names_.is_left_unloaded(name, numbered.numbers.front())) continue;
      const auto& [example, is_parameter] = kind->second;
      const std::string module = NumberedName(example).like(numbered);
      if (left_alone.empty()) left_alone = module;
      if (is_parameter ? config_.targets_parameter(module) : config_.targets(module).value_or(false))
        refuse_missing(module, is_parameter ? "target_parameters" : "target_modules");
    }
    if (!left_alone.empty() && !config_.settings().has("layers_to_transform")) {
      log::warn("{} adapts some layers but not {}; if it was made for all, {} is not its base", adapter_.name,
                left_alone, base_.name);
    }
  }

  // PEFT 0.18 trains the biases of `bias="lora_only"` but does not save them.
  void warn_of_lost_biases() const {
    if (config_.settings().text("bias", "none") == "none") return;
    for (const auto& [name, changes] : changes_) {
      const std::string bias = name.substr(0, name.rfind('.')) + ".bias";
      const bool is_saved = changes_.contains(bias) && changes_.at(bias).frozen;
      if (!changes.a || !base_.tensors.contains(bias) || is_saved) continue;
      return log::warn("{} trained biases but did not save {}, so the base's is used, as PEFT would", adapter_.name,
                       bias);
    }
  }

  void check_saved_modules_are_there() const {
    for (const std::string& module : config_.modules_to_save()) {
      const auto is_its_weight = [&](const auto& entry) {
        return ("." + entry.first).ends_with("." + module + ".weight");
      };
      const auto is_saved = [&](const auto& entry) { return is_its_weight(entry) && entry.second.whole; };
      if (std::ranges::any_of(base_.tensors, is_its_weight) && std::ranges::none_of(changes_, is_saved)) {
        config_.settings().fail("modules_to_save",
                                fmt::format("lists {}, but the adapter has no weight for it; save it again", module));
      }
    }
  }

  const Source& adapter_;
  const PeftConfig& config_;
  const Source& base_;
  const BaseNames& names_;
  ChangesByTensor changes_;
  std::map<std::string, StackChanges> stacks_;
  std::map<std::string, std::vector<std::string>> parameters_;  // Those that are adapted, by module.
  std::set<std::string> adapted_;                               // The base's tensors that have factors.
  // By the name of such a tensor without its numbers: one's path in PEFT, and whether that is a parameter's.
  std::map<std::vector<std::string>, std::pair<std::string, bool>> adapted_kinds_;
};

}  // namespace

AdapterChanges match_tensors(const Source& adapter, const PeftConfig& config, const Source& base,
                             const BaseNames& names) {
  return Matcher(adapter, config, base, names).match();
}

}  // namespace shardtune::exporting
