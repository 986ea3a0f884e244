#include "model/adapter.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>

#include "base/spelling.h"
#include "model/adapter_method.h"
#include "model/modules.h"
#include "model/settings_file.h"
#include "weights/pickle.h"
#include "weights/tensor_files.h"

namespace shardtune::model {
namespace {

std::vector<std::string> module_paths(const Config& config, int64_t layers) {
  std::vector<std::string> paths;
  for (int64_t layer = 0; layer < layers; ++layer) {
    for (const LinearModule& module : linear_modules(config, layer)) paths.push_back(module.path);
  }
  return paths;
}

std::vector<std::string> module_names(const Config& config) {
  std::vector<std::string> names = module_paths(config, 1);
  for (std::string& name : names) name.erase(0, name.rfind('.') + 1);
  return names;
}

// PEFT's rule: the whole path, or its end from after a dot.
std::vector<std::string> matching_modules(const Config& config, const std::string& target) {
  std::vector<std::string> paths = module_paths(config, config.layers);
  std::erase_if(paths, [&](const std::string& path) { return path != target && !path.ends_with("." + target); });
  return paths;
}

Settings read_adapter_config(const fs::path& folder) {
  if (!fs::exists(folder / kAdapterConfigFile)) {
    throw InputError("{} is missing; name a folder that holds a PEFT adapter{}", (folder / kAdapterConfigFile).string(),
                     fs::exists(folder / "adapter") ? ", such as " + (folder / "adapter").string() : "");
  }
  return Settings(folder / kAdapterConfigFile);
}

void check_plain_lora(const Settings& settings) {
  check_lora_on_unchanged_base(settings);
  for (const char* key : {"use_dora", "rank_pattern", "alpha_pattern", "lora_bias", "modules_to_save",
                          "trainable_token_indices", "layer_replication", "target_parameters",
                          "alora_invocation_tokens", "use_qalora", "arrow_config", "megatron_config"}) {
    const Json value = settings.json().value(key, Json());
    if (!value.empty() && value != false)
      settings.fail(key, "is set, which shardtune does not support; use a plain LoRA adapter");
  }
}

}  // namespace

AdapterBase AdapterBase::read(const fs::path& adapter_folder) {
  const Settings settings = read_adapter_config(adapter_folder);
  return {settings.text("base_model_name_or_path", ""), settings.text("revision", "")};
}

Adapter Adapter::from_options(const LoraOptions& options, const Config& config) {
  Adapter adapter{.rank = options.rank, .alpha = options.alpha};
  const std::vector<std::string> names = module_names(config);
  for (const std::string& target : options.targets.empty() ? names : options.targets) {
    const std::vector<std::string> paths = matching_modules(config, target);
    if (paths.empty()) {
      throw InputError("lora.targets: \"{}\" matches no module that can be adapted (the nearest is {}); choose from {}",
                       target, nearest_word(target, names), fmt::join(names, ", "));
    }
    adapter.modules.insert(paths.begin(), paths.end());
  }
  return adapter;
}

Adapter Adapter::read(const fs::path& folder, const Config& config) {
  const Settings settings = read_adapter_config(folder);
  check_plain_lora(settings);
  Adapter adapter{.rank = settings.size("r", 8),
                  .alpha = settings.number("lora_alpha", 8),
                  .rank_stabilised = settings.flag("use_rslora", false),
                  .dropout = settings.number("lora_dropout", 0)};

  // The tensors say which modules are adapted, whichever of PEFT's many keys chose them.
  const fs::path file = folder / kAdapterWeightsFile;
  if (!fs::exists(file)) weights::refuse_pickle_in(folder);
  const std::vector<std::string> names = weights::TensorFiles::open_file(file).names();
  std::set<std::string> unused(names.begin(), names.end());
  for (const std::string& path : module_paths(config, config.layers)) {
    if (unused.erase(tensor_name(path, 'A')) + unused.erase(tensor_name(path, 'B')) > 0) adapter.modules.insert(path);
  }
  if (!unused.empty() || adapter.modules.empty()) {
    throw InputError(
        "{}: {}; use a plain LoRA adapter that was made for this model", file.string(),
        unused.empty() ? "it has no tensors" : *unused.begin() + " belongs to no linear module of the model's layers");
  }
  return adapter;
}

void Adapter::write_config(const fs::path& folder, const AdapterBase& base, const Config& config) const {
  write_json_file(folder / kAdapterConfigFile,
                  {
                      {"peft_type", "LORA"},
                      {"task_type", "CAUSAL_LM"},
                      {"base_model_name_or_path", base.name},
                      {"revision", base.revision.empty() ? Json() : Json(base.revision)},
                      {"r", rank},
                      // Other readers expect an integer where it is one.
                      {"lora_alpha", alpha == std::floor(alpha) ? Json(std::llround(alpha)) : Json(alpha)},
                      {"use_rslora", rank_stabilised},
                      {"lora_dropout", 0.0},
                      {"target_modules", targets(config)},
                      {"bias", "none"},
                      {"inference_mode", true},
                  });
}

float Adapter::scale() const {
  return static_cast<float>(alpha / (rank_stabilised ? std::sqrt(rank) : static_cast<double>(rank)));
}

std::vector<std::string> Adapter::targets(const Config& config) const {
  std::vector<std::string> targets;
  for (const std::string& name : module_names(config)) {
    std::vector<std::string> paths = matching_modules(config, name);
    if (std::erase_if(paths, [&](const std::string& path) { return !modules.contains(path); }) == 0) paths = {name};
    targets.insert(targets.end(), paths.begin(), paths.end());
  }
  return targets;
}

std::string Adapter::tensor_name(const std::string& module_path, char factor) {
  return fmt::format("base_model.model.{}.lora_{}.weight", module_path, factor);
}

}  // namespace shardtune::model
