#pragma once

#include <set>
#include <string>
#include <vector>

#include "model/config.h"
#include "weights/tensor_files.h"

// Which linear modules an adapter has, in a recipe's terms and in PEFT's.
namespace shardtune::model {

// The paths that lora.targets names. None means all but the routers. Throws InputError.
std::set<std::string> choose_targets(const Config& config, const std::vector<std::string>& targets, bool dora);

// PEFT's `target_modules` and `target_parameters`.
struct PeftTargets {
  std::vector<std::string> modules;
  std::vector<std::string> parameters;
};

// The shortest lists that name exactly `paths`.
PeftTargets peft_targets(const Config& config, const std::set<std::string>& paths);

// The spelling of an adapter's tensor that `file` has, or else `name`.
std::string name_in_adapter(const Config& config, const weights::TensorFiles& file, const std::string& name);

}  // namespace shardtune::model
