#pragma once

#include <set>
#include <string>
#include <vector>

#include "base/file.h"
#include "model/config.h"
#include "model/lora_options.h"

namespace shardtune::model {

inline constexpr const char* kAdapterConfigFile = "adapter_config.json";
inline constexpr const char* kAdapterWeightsFile = "adapter_model.safetensors";

// The model that an adapter was made for.
struct AdapterBase {
  static AdapterBase read(const fs::path& adapter_folder);

  std::string name;      // A Hub id or a folder.
  std::string revision;  // May be empty.
};

// A LoRA adapter's settings, in PEFT's terms. An adapted module computes W x + scale B A x.
struct Adapter {
  // Both throw InputError: for a target that matches no module, or for a folder that is not plain LoRA on this model.
  static Adapter from_options(const LoraOptions& options, const Config& config);
  static Adapter read(const fs::path& folder, const Config& config);

  void write_config(const fs::path& folder, const AdapterBase& base, const Config& config) const;

  float scale() const;

  // The shortest list in PEFT's `target_modules` form that names exactly `modules`.
  std::vector<std::string> targets(const Config& config) const;

  // `factor` is 'A' or 'B'.
  static std::string tensor_name(const std::string& module_path, char factor);

  int64_t rank = 0;
  double alpha = 0;
  bool rank_stabilised = false;
  double dropout = 0;             // What a folder asked for.
  std::set<std::string> modules;  // By path.
};

}  // namespace shardtune::model
