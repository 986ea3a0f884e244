#include "export/base_names.h"

#include <absl/strings/numbers.h>

#include <algorithm>
#include <array>

#include "model/adapter.h"
#include "model/family.h"
#include "model/modules.h"

namespace shardtune::exporting {
namespace {

// What many architectures share. It serves those too that have no family in shardtune, and the towers of any.
// A name may begin with any of the first, by the class that loaded or saved it.
constexpr std::array kUsualStarts = {"model.language_model.",
                                     "language_model.model.",
                                     "model.language_model.model.",
                                     "language_model.model.model.",
                                     "language_model.",
                                     "model.",
                                     "transformer.",
                                     ""};
constexpr std::array<std::pair<std::string_view, std::string_view>, 3> kUsualParts = {{
    {"_tower.vision_model.", "_tower."},
    {"embed_out.", "lm_head."},
    {".block_sparse_moe.", ".mlp."},
}};

std::string parent_of(const std::string& path) { return path.substr(0, path.rfind('.')); }

std::optional<model::Config> config_if_trainable(const Json& config, const std::string& model_type) {
  if (model_type.empty() || model::find_family(model_type) == nullptr) return std::nullopt;
  try {
    return model::Config::from({config, "config.json"});
  } catch (const InputError&) {
    return std::nullopt;  // Merging asks less of a model than training does.
  }
}

}  // namespace

BaseNames::BaseNames(Json config, const StoredTensors& tensors)
    : config_(std::move(config)), tensors_(tensors), starts_(kUsualStarts.begin(), kUsualStarts.end()) {
  if (const Json type = config_.value("model_type", Json()); type.is_string()) model_type_ = type;
  starts_.push_back(model_type_ + ".");
}

const BaseNames::Known& BaseNames::known() const {
  if (known_) return *known_;
  Known& known = known_.emplace(Known{.model = config_if_trainable(config_, model_type_)});
  if (!known.model) {
    known.apart = {{model::kGateUpStack, {"gate_proj", "up_proj"}},
                   {model::kGateUpStack, {"w1", "w3"}},
                   {"up_proj", {"up_proj"}},
                   {model::kDownStack, {"down_proj"}},
                   {model::kDownStack, {"w2"}}};
    return known;
  }
  for (const auto& [in_model, in_files] : known.model->renamings)
    known.backwards.renamings.push_back({in_files, in_model});
  for (const model::Module& module : known.model->layer_modules()) {
    const std::string parameter = model::last_part(module.name.path);
    if (!module.is_stack() || std::ranges::count(known.apart, parameter, &Apart::parameter) > 0) continue;
    known.stacks.push_back(module);
    // Tools that quantise cut even the stacks that transformers has never had apart.
    const bool is_gate_up = parameter == model::kGateUpStack;
    known.apart.push_back(
        {parameter, is_gate_up ? std::vector<std::string>{"gate_proj", "up_proj"} : std::vector{parameter}});
    if (!module.stored_apart.empty()) known.apart.back().modules = module.stored_apart;
  }
  return known;
}

const model::Config* BaseNames::model() const {
  const std::optional<model::Config>& config = known().model;
  return config ? &*config : nullptr;
}

const model::Module* BaseNames::stack_module(const std::string& parameter) const {
  for (const model::Module& module : known().stacks) {
    if (model::last_part(module.name.path) == parameter) return &module;
  }
  return nullptr;
}

std::optional<std::string> BaseNames::find_by_habit(const std::string& name) const {
  if (tensors_.contains(name)) return name;
  std::vector<std::string> spellings = {name};
  for (const auto& [older, newer] : kUsualParts) {
    const bool is_older = name.find(older) != name.npos;
    const std::string_view own = is_older ? older : newer;
    if (const size_t at = name.find(own); at != name.npos)
      spellings.push_back(std::string(name).replace(at, own.size(), is_older ? newer : older));
  }
  for (const std::string& spelling : spellings) {
    for (const std::string& own : starts_) {
      if (!spelling.starts_with(own)) continue;
      for (const std::string& start : starts_) {
        if (std::string other = start + spelling.substr(own.size()); tensors_.contains(other)) return other;
      }
    }
  }
  return std::nullopt;
}

std::optional<std::string> BaseNames::find(const std::string& name) const {
  std::optional<std::string> found = find_by_habit(name);
  const model::Config* const config = found ? nullptr : model();
  if (config == nullptr) return found;
  // An older adapter has the names of older files.
  for (const std::string& loaded : known().backwards.spellings(name)) {
    for (const std::string& spelling : config->spellings(loaded)) {
      if (!found) found = find_by_habit(spelling);
    }
  }
  return found;
}

std::optional<StoredStack> BaseNames::find_stack(const std::string& name) const {
  if (const std::optional<std::string> fused = find(name)) {
    const weights::TensorInfo& info = tensors_.at(*fused).info;
    if (info.shape.size() != 3 || info.elements() == 0) return std::nullopt;
    return StoredStack{{*fused}, info.shape.front()};
  }
  for (const auto& [parameter, modules] : known().apart) {
    if (parameter != model::last_part(name)) continue;
    const std::optional<std::string> first = find(fmt::format("{}.0.{}.weight", parent_of(name), modules.front()));
    if (!first) continue;
    const std::string experts = parent_of(parent_of(parent_of(*first)));
    StoredStack stack{.modules = std::ssize(modules)};
    const auto name_of = [&](const std::string& module) {
      return fmt::format("{}.{}.{}.weight", experts, stack.experts, module);
    };
    const auto is_stored = [&](const std::string& module) { return tensors_.contains(name_of(module)); };
    for (; std::ranges::all_of(modules, is_stored); ++stack.experts)
      std::ranges::transform(modules, std::back_inserter(stack.names), name_of);
    if (stack.experts > 0) return stack;
  }
  return std::nullopt;
}

std::optional<PlaceInStack> BaseNames::find_in_stack(const std::string& expert_module) const {
  const std::string own = model::last_part(expert_module);
  int64_t expert = 0;
  if (!absl::SimpleAtoi(model::last_part(parent_of(expert_module)), &expert) || expert < 0) return std::nullopt;
  for (const auto& [parameter, modules] : known().apart) {
    const auto module = std::ranges::find(modules, own);
    if (module == modules.end() && own != parameter) continue;
    const std::optional<StoredStack> stack = find_stack(parent_of(parent_of(expert_module)) + "." + parameter);
    if (!stack || !stack->is_fused() || expert >= stack->experts) continue;
    if (own == parameter) return PlaceInStack{*stack, parameter, expert};
    return PlaceInStack{*stack, parameter, expert, module - modules.begin(), std::ssize(modules)};
  }
  return std::nullopt;
}

bool BaseNames::is_left_unloaded(const std::string& stored_name, int64_t layer) const {
  const Json& text = text_settings(config_);
  const Json depth = text.value("num_hidden_layers", Json());
  if (text.contains("num_nextn_predict_layers") && depth.is_number_integer() && layer >= depth) return true;
  const auto is_in = [&](const std::string& part) { return stored_name.find(part) != stored_name.npos; };
  return model() != nullptr && std::ranges::any_of(model()->other_parts, is_in);
}

}  // namespace shardtune::exporting
