#include "export/written_types.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "export/base_names.h"
#include "model/config.h"

namespace shardtune::exporting {
namespace {

using ops::DType;

constexpr const char* kQuantisationKey = "quantization_config";

// Whether these settings name a quantisation.
bool check_method(const model::Settings& settings) {
  if (!settings.has(kQuantisationKey)) return false;
  const Json& how = settings.json()[kQuantisationKey];
  const auto text = [&](const char* key) { return how.is_object() ? how.value(key, Json()) : Json(); };
  if (text("quant_method") == "fp8" || text("quant_method") == "mxfp4") return true;
  std::vector<std::string> names;
  for (const char* key : {"quant_method", "quant_algo"}) {
    if (text(key).is_string()) names.push_back(text(key).dump());
  }
  settings.fail(kQuantisationKey,
                fmt::format("marks a quantised model{}, and only FP8 and MXFP4 are decoded; use the one that it was "
                            "made from",
                            names.empty() ? "" : fmt::format(" ({})", fmt::join(names, ", "))));
}

// What a quantised release leaves in floats is bf16, whether or not it says so.
DType type_named_in(const Json& config) {
  for (const Json* settings : {&config, &text_settings(config)}) {
    for (const char* key : {"dtype", "torch_dtype"}) {
      const Json name = settings->value(key, Json());
      if (name.is_string()) return name == "float32" ? DType::kF32 : name == "float16" ? DType::kF16 : DType::kBF16;
    }
  }
  return DType::kBF16;
}

bool is_stored_in_fp32(const StoredTensor& tensor) {
  return weights::float_type(tensor.info.type) == DType::kF32 && !tensor.is_decoded;
}

// By their names in the files.
std::set<std::string> tensors_of(const BaseNames& names, const std::vector<model::Module>& modules) {
  std::set<std::string> found;
  for (const model::Module& module : modules) {
    if (const std::optional<StoredStack> stack = module.is_stack() ? names.find_stack(module.name.path) : std::nullopt)
      found.insert(stack->names.begin(), stack->names.end());
    for (const std::string& name : {module.weight_name(), module.bias_name()}) {
      if (const std::optional<std::string> stored = names.find(name)) found.insert(*stored);
    }
  }
  return found;
}

// Such as a router's biases, which differ by less than bf16's steps.
std::set<std::string> kept_in_fp32(const BaseNames& names, const StoredTensors& tensors) {
  const auto has_fp32 = [](const auto& entry) { return is_stored_in_fp32(entry.second); };
  if (std::ranges::none_of(tensors, has_fp32) || names.model() == nullptr) return {};
  std::vector<model::Module> modules = names.model()->layer_modules();
  std::erase_if(modules, [](const model::Module& module) { return !module.keeps_fp32; });
  std::set<std::string> kept = tensors_of(names, modules);
  std::erase_if(kept, [&](const std::string& name) { return !is_stored_in_fp32(tensors.at(name)); });
  return kept;
}

}  // namespace

SavedTypes SavedTypes::like(const Source& stored, DType type) {
  SavedTypes saved{.usual = type};
  const BaseNames names(read_settings(stored.folder / "config.json"), stored.tensors);
  const model::Config* const config = names.model();
  if (config == nullptr) return saved;
  std::vector<model::Module> modules = config->layer_modules();
  modules.push_back(config->final_norm.as_module());
  for (const std::string& path : {config->embedding_module(), {model::kHeadModule}, {model::kScoreModule}})
    modules.push_back({.name = {path}});
  const std::set<std::string> of_text_model = tensors_of(names, modules);
  const std::set<std::string> in_fp32 = kept_in_fp32(names, stored.tensors);
  for (const auto& [name, tensor] : stored.tensors) {
    const bool is_other_part = !of_text_model.contains(name) && config->is_other_part(name) && !tensor.is_decoded;
    if (is_other_part || in_fp32.contains(name)) saved.others[name] = tensor.info.type;
  }
  return saved;
}

void check_can_be_decoded(const model::Settings& config, const Source& model) {
  const bool has_text_model = config.json().value("text_config", Json()).is_object();
  const bool is_quantised = check_method(config) || (has_text_model && check_method(config.section("text_config")));
  for (const auto& [name, tensor] : model.tensors) {
    const std::string& type = tensor.info.type;
    if (!is_quantised || !(type.starts_with("F8") || type == "F4" || type == "I8" || type == "U8")) continue;
    throw InputError(
        "{}: {} is stored as {}, without scales in the form of FP8 (_scale_inv) or MXFP4 (_blocks and _scales); use "
        "the model that it was made from",
        model.name, name, type);
  }
}

void settle_decoded_types(const Source& model, Json& config, std::vector<TensorPlan>& tensors) {
  const std::string type = weights::type_name(type_named_in(config));
  for (TensorPlan& tensor : tensors) {
    const auto stored = model.tensors.find(tensor.info.name);
    if ((stored == model.tensors.end() ? tensor.start : stored->second).is_decoded) tensor.info.type = type;
  }
  config.erase(kQuantisationKey);
  text_settings(config).erase(kQuantisationKey);
}

void convert_types(const Source& model, const Json& config, DType type, std::vector<TensorPlan>& tensors) {
  SavedTypes types{.usual = type};
  if (type != DType::kF32) {
    for (const std::string& name : kept_in_fp32(BaseNames(config, model.tensors), model.tensors))
      types.others[name] = weights::type_name(DType::kF32);
  }
  convert_types(types, tensors);
}

void convert_types(const SavedTypes& saved, std::vector<TensorPlan>& tensors) {
  for (TensorPlan& tensor : tensors) {
    if (!weights::float_type(tensor.info.type)) continue;
    const auto own = saved.others.find(tensor.info.name);
    tensor.info.type = own == saved.others.end() ? weights::type_name(saved.usual) : own->second;
  }
}

}  // namespace shardtune::exporting
